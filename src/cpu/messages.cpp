// Packs and unpacks the messages between ranks, with the kernels of forward and backward.
#include "cpu/messages.h"

#include <algorithm>

#include "cpu/tuning.h"
#include "host/team.h"

namespace tbe::cpu {
namespace {

constexpr int32_t kRowsPerTask = 1024;
constexpr int64_t kRowsPerThread = 4096;  // for fewer, waking a thread costs more than it saves

// Calls body(item, first row, end row) for tasks that cover the rows of every item.
template <class Item, class Body>
void for_each_task(const std::vector<Item>& items, int32_t Item::* rows, Runtime& runtime,
                   Body&& body) {
  std::vector<std::pair<const Item*, int64_t>> tasks;
  int64_t total = 0;
  for (const Item& item : items) {
    for (int64_t row = 0; row < item.*rows; row += kRowsPerTask) tasks.emplace_back(&item, row);
    total += item.*rows;
  }
  const auto threads = std::clamp<int64_t>(total / kRowsPerThread, 1, runtime.thread_count());
  host::Team(runtime, static_cast<int>(threads))
      .for_each(static_cast<int64_t>(tasks.size()), [&](int64_t task, int /*worker*/) {
        const auto [item, first] = tasks[task];
        body(*item, first, std::min<int64_t>(first + kRowsPerTask, item->*rows));
      });
}

}  // namespace

void copy_words(const std::vector<WordCopy>& copies) {
  for (const WordCopy copy : copies) {
    for (int64_t i = 0; i < copy.count; ++i) copy.copy(i);
  }
}

// Each output row is a bag of its parts' rows.
void unpack_outputs(const Kernels& kernels, const OutputParts& parts, Runtime& runtime) {
  int64_t bytes = 0;
  for (const OutputSlice& slice : parts.slices) {
    bytes += int64_t{slice.rows} * slice.width * size_of(slice.output.dtype);
  }
  const auto pool = [&](const OutputSlice& slice, int64_t first, int64_t end) {
    const bool is_mean = slice.pooling == Pooling::kMean;
    std::vector<const void*> rows;
    std::vector<float> scales;
    int64_t bounds[kRowsPerTask + 1];
    bounds[0] = 0;
    rows.reserve(end - first + kMaxRowsAhead);
    for (int64_t row = first; row < end; ++row) {
      parts.index.for_each_part(slice, parts.blocks.data(), row,
                                [&](const char* part) { rows.push_back(part); });
      if (is_mean) scales.resize(rows.size(), parts.index.scale(slice, row));
      bounds[row - first + 1] = static_cast<int64_t>(rows.size());
    }
    rows.resize(rows.size() + kMaxRowsAhead, slice.output.data);  // these are only prefetched
    PoolTask task = {
        {rows.data(), is_mean ? scales.data() : nullptr, parts.index.dtype, slice.width, true},
        bounds,
        end - first,
        false,
        {slice.output.at(first * slice.stride), slice.output.dtype},
        slice.stride,
        false};
    task.bypass_cache = bytes >= kMinStreamedOutputBytes && task.writes_whole_lines();
    kernels.pool(task);
  };
  for_each_task(parts.slices, &OutputSlice::rows, runtime, pool);
}

void pack_gradients(const Kernels& kernels, const OutputParts& parts, float factor,
                    Runtime& runtime) {
  const auto pack = [&](const PartBlock& block, int64_t first, int64_t end) {
    const OutputSlice& slice = parts.slices[block.slice];
    const Output target = {block.rows, parts.index.dtype};
    kernels.pack({slice.output,
                  slice.stride,
                  end - first,
                  slice.width,
                  slice.max_gradient,
                  slice.pooling == Pooling::kMean ? parts.index.offsets + slice.first_bag : nullptr,
                  {target.at(first * slice.width), target.dtype},
                  parts.index.part_rows + block.first_part + first,
                  factor});
  };
  for_each_task(parts.blocks, &PartBlock::parts, runtime, pack);
}

}  // namespace tbe::cpu
