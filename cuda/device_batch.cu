// Two kernels. A repaired offset is a running maximum, so the first finds the maximum of each tile,
// and the second starts each tile from the maxima before it.
#include "device_batch.cuh"

#include <algorithm>

#include "warp.cuh"

namespace tbe::cuda {
namespace {

using Tiles = DeviceBatch::Tiles;

constexpr int kOffsetsPerRound = kValuesPerLane * kWarpSize;

// Uploads travel as a kernel's parameter. Unlike a copy from host memory, that never waits, needs
// no pinned buffer, and is captured by value in a CUDA graph.
template <int kBytes>
struct Payload {
  static constexpr int kWords = kBytes / sizeof(uint4);

  uint4 words[kWords];
  int count;
  uint4* target;
};

// A launch copies all of its parameters, so the smallest that fits is used.
using SmallPayload = Payload<3800>;
using MediumPayload = Payload<12000>;
using LargePayload = Payload<32000>;

// Calls body(position, offset) in all lanes for each 32 offsets of the tile, in order. A lane
// past the last offset gets 0.
template <class Body>
__device__ __forceinline__ void for_each_offset(const Ids& ids, const Tiles& tiles, int64_t tile,
                                                Body&& body) {
  const auto end = static_cast<unsigned>(lesser((tile + 1) * tiles.length, ids.offsets.size));
  for (auto first = static_cast<unsigned>(tile * tiles.length); first < end;
       first += kOffsetsPerRound) {
    int64_t offsets[kValuesPerLane];
    ids.offsets.visit([&](const auto* values) {
      TBE_UNROLL
      for (unsigned i = 0; i < kValuesPerLane; ++i) {
        const unsigned position = first + i * kWarpSize + lane_index();
        offsets[i] = position < end ? __ldg(values + position) : 0;
      }
    });
    TBE_UNROLL
    for (unsigned i = 0; i < kValuesPerLane; ++i) {
      body(first + i * kWarpSize + lane_index(), offsets[i]);
    }
  }
}

__device__ __forceinline__ int clamped(const Ids& ids, int64_t offset) {
  return static_cast<int>(ids.clamp_offset(offset));
}

template <class AnyPayload>
__global__ void __launch_bounds__(kBlockThreads)
    begin_batch(const __grid_constant__ AnyPayload payload, const Ids ids, const Tiles tiles,
                const SavedRate rate) {
  if (const int64_t word = thread_index(); word < payload.count)
    payload.target[word] = payload.words[word];
  if (thread_index() == 0 && rate.copy != nullptr) *rate.copy = *rate.current;
  const int64_t tile = warp_index();
  if (tile >= tiles.count) return;
  int maximum = 0;
  for_each_offset(ids, tiles, tile, [&](unsigned /*position*/, int64_t offset) {
    maximum = greater(maximum, clamped(ids, offset));
  });
  maximum = running_maximum(maximum);
  if (lane_index() == kWarpSize - 1) tiles.maxima[tile] = maximum;
}

__global__ void __launch_bounds__(kBlockThreads)
    repair_offsets(const Ids ids, const Tiles tiles, int64_t* repaired, FaultTally* tally) {
  const int64_t tile = warp_index();
  if (tile >= tiles.count) return;
  int carried = 0;
  for (int before = lane_index(); before < tile; before += kWarpSize) {
    carried = greater(carried, tiles.maxima[before]);
  }
  carried = in_last_lane(running_maximum(carried));
  for_each_offset(ids, tiles, tile, [&](unsigned position, int64_t offset) {
    const int within = running_maximum(clamped(ids, offset));
    const int before = __shfl_up_sync(kFullWarp, within, 1);
    const int previous = lane_index() == 0 ? carried : greater(carried, before);
    if (position < ids.offsets.size) {
      repaired[position] = greater(carried, within);
      if (!OffsetRange(ids, position, previous).contains(offset)) count_fault(tally, position);
    }
    carried = greater(carried, in_last_lane(within));
  });
}

// Sends the uploads from word `first` on, as far as they fit. Returns how many it sent.
template <class AnyPayload>
size_t launch_begin_batch(const Stream& stream, const Scratch& scratch, size_t first,
                          const Ids& ids, const Tiles& tiles, const SavedRate& rate) {
  AnyPayload payload = {};
  payload.count =
      static_cast<int>(lesser<size_t>(scratch.uploads().size() - first, AnyPayload::kWords));
  payload.target = scratch.upload_target() + first;
  std::copy_n(&scratch.uploads()[first], payload.count, payload.words);
  stream.launch(begin_batch<AnyPayload>, greater(payload.count, tiles.count * kWarpSize), {},
                payload, ids, tiles, rate);
  return payload.count;
}

void begin(const Stream& stream, const Scratch& scratch, const Ids& ids, const Tiles& tiles,
           const SavedRate& rate) {
  for (size_t sent = 0; sent < scratch.uploads().size();) {
    const size_t left = scratch.uploads().size() - sent;
    const auto launch = left <= SmallPayload::kWords    ? launch_begin_batch<SmallPayload>
                        : left <= MediumPayload::kWords ? launch_begin_batch<MediumPayload>
                                                        : launch_begin_batch<LargePayload>;
    sent += launch(stream, scratch, sent, ids, sent == 0 ? tiles : Tiles{}, rate);
  }
}

}  // namespace

void send_uploads(const Stream& stream, const Scratch& scratch) {
  begin(stream, scratch, {}, {}, {});
}

DeviceBatch::DeviceBatch(const Batch& batch, Scratch& scratch)
    : view_{batch.ids, batch.output, nullptr,
            nullptr,   nullptr,      static_cast<int64_t>(batch.segments.size())},
      output_stride_(batch.segments.empty() ? 0 : batch.segments[0].output_stride) {
  const int64_t offsets = batch.ids.offsets.size;
  tiles_.length = round_up(divide_up(offsets, kMostOffsetTiles), kOffsetsPerRound);
  tiles_.count = static_cast<int>(divide_up(offsets, tiles_.length));
  scratch.upload(batch.tables, &view_.tables);
  scratch.upload(batch.segments, &view_.segments);
  scratch.reserve(offsets, &view_.offsets);
  scratch.reserve(tiles_.count, &tiles_.maxima);
}

void DeviceBatch::send(const Stream& stream, const Scratch& scratch, FaultTally* tally,
                       const SavedRate& rate) const {
  begin(stream, scratch, view_.ids, tiles_, rate);
  stream.launch(repair_offsets, int64_t{tiles_.count} * kWarpSize, {}, view_.ids, tiles_,
                const_cast<int64_t*>(view_.offsets), tally);
}

}  // namespace tbe::cuda
