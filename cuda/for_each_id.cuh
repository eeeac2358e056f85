// Visits every id of a batch. Each warp takes equally many ids, however the bags vary.
#pragma once

#include "fault_tally.cuh"
#include "warp.cuh"

namespace tbe::cuda {

constexpr unsigned kIdsPerWarp = kValuesPerLane * kWarpSize;

inline int64_t threads_for_ids(const BatchView& batch) {
  return divide_up(batch.ids.indices.size, kIdsPerWarp) * kWarpSize;
}

// Up to kIdsPerWarp consecutive ids of one segment.
struct IdSpan {
  unsigned begin;
  unsigned end;
  const Segment& segment;

  // Calls body(position, row) for each id, in one lane, and counts the bad ones.
  template <class Body>
  __device__ __forceinline__ void for_each_id(const BatchView& batch, FaultTally* tally,
                                              Body&& body) const {
    const Table table = batch.tables[segment.table];
    const unsigned first = begin + lane_index();
    int64_t indices[kValuesPerLane];
    batch.ids.indices.visit([&](const auto* values) {
      TBE_UNROLL
      for (unsigned i = 0; i < kValuesPerLane; ++i) {
        const unsigned position = first + i * kWarpSize;
        indices[i] = position < end ? __ldg(values + position) : 0;
      }
    });
    TBE_UNROLL
    for (unsigned i = 0; i < kValuesPerLane; ++i) {
      const unsigned position = first + i * kWarpSize;
      if (position >= end) break;
      if (table.is_bad(indices[i])) count_fault(tally, batch.ids.offsets.size + position);
      body(position, table.row_of(indices[i]));
    }
  }
};

// Calls body(span) in all lanes of one warp, for spans that cover the ids that are in a bag.
template <class Body>
__device__ __forceinline__ void for_each_span_of_ids(const BatchView& batch, Body&& body) {
  const int64_t warp = warp_index();
  auto begin = static_cast<unsigned>(greater(warp * kIdsPerWarp, batch.offsets[0]));
  const auto last_end = lesser((warp + 1) * kIdsPerWarp, batch.offsets[batch.ids.bags()]);
  while (begin < last_end) {
    const Segment& segment =
        batch.segments[last_that_holds(0, batch.segment_count - 1, [&](unsigned index) {
          return batch.offsets[batch.segments[index].first_bag] <= begin;
        })];
    const auto end = static_cast<unsigned>(lesser(last_end, batch.offsets[segment.end_bag]));
    body(IdSpan{begin, end, segment});
    begin = end;
  }
}

}  // namespace tbe::cuda
