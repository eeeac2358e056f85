// The kernel that hands each distinct row's summed gradient to a sink. A Sink has:
//
//   kWidestVector            the most elements that a lane should move at once
//   is_whole(table, width)   whether all that it touches of the table is whole, aligned vectors
//   for_table(table, index)  an object for the rows of that table, with
//     fetch(row, lanes)        starts the loads of a row
//     take(row, entry, lanes)  the gradient is in the lanes' slices; `entry` is the run's first
#pragma once

#include "core/size_limits.h"
#include "lanes.cuh"
#include "long_runs.cuh"

namespace tbe::cuda {

// How the lanes hold a row. This orders the row's sums, so it follows from the table's dim alone:
// replicas must stay equal although each rank has other tables beside them.
enum class RowSize : uint8_t { kOneVector, kTwoVectors, kStaged };

template <class Sink, RowSize kSize>
using LanesFor = std::conditional_t<
    kSize == RowSize::kOneVector, RegisterLanes<Sink::kWidestVector, 1>,
    std::conditional_t<kSize == RowSize::kTwoVectors, RegisterLanes<kNarrowWidth, 2>,
                       StagedLanes<kNarrowWidth>>>;

template <class Sink>
TBE_INLINE RowSize row_size(int dim) {
  const bool suits_widest = Sink::kWidestVector == kNarrowWidth || dim % Sink::kWidestVector == 0;
  if (suits_widest && dim <= LanesFor<Sink, RowSize::kOneVector>::kMaxDim) {
    return RowSize::kOneVector;
  }
  return dim <= LanesFor<Sink, RowSize::kTwoVectors>::kMaxDim ? RowSize::kTwoVectors
                                                              : RowSize::kStaged;
}

struct alignas(16) Run {
  int64_t row;
  int first_term;
  int terms;  // for a long run, minus its number of chunks; the first term points to their sums
};

// A warp's shared memory. A short run that starts in its window ends within the next 32 entries.
// The gradient of a staged row follows.
struct WarpMemory {
  Term terms[2 * kWarpSize];
  Run runs[kWarpSize];
};

struct SinkArguments {
  Groups groups;
  OutputGradient gradient;
  ChunkSums sums;
  int window;  // up to 32 entries
  int warp_bytes;
  bool is_whole;
};

// What a lane learns about its own entry.
struct Entry {
  int64_t key;
  bool starts_run;  // within the window
  int terms;        // as in Run
};

// Finds the runs that start in the window, and puts their terms into shared memory. Each lane looks
// at two entries, 32 apart.
__device__ __forceinline__ Entry read_window(const SinkArguments& arguments, unsigned first,
                                             Term* terms) {
  const Groups& groups = arguments.groups;
  const auto size = static_cast<unsigned>(groups.size);
  const unsigned near = first + lane_index();
  const unsigned far = near + kWarpSize;
  int64_t key = 0;
  bool is_new = false;
  bool is_new_far = false;
  groups.keys.visit([&](const auto* keys) {
    using Key = std::decay_t<decltype(*keys)>;
    // Before the first entry, the unsigned position wraps around to one past the last.
    const auto key_at = [&](unsigned i) {
      return i < size ? __ldg(keys + i) : static_cast<Key>(groups.no_row);
    };
    const Key near_keys[] = {key_at(near - 1), key_at(near)};
    const Key far_keys[] = {key_at(far - 1), key_at(far)};
    key = near_keys[1];
    is_new = near_keys[0] != near_keys[1];
    is_new_far = far_keys[0] != far_keys[1];
  });
  const uint64_t far_starts = __ballot_sync(kFullWarp, is_new_far);
  const uint64_t starts = far_starts << kWarpSize | __ballot_sync(kFullWarp, is_new);
  const int length = __ffs(static_cast<int>(starts >> (lane_index() + 1)));  // 0 for a long run
  Entry entry = {key, is_new && key != groups.no_row && lane_index() < arguments.window, length};

  const unsigned owners = __ballot_sync(kFullWarp, entry.starts_run);
  if (owners == 0) return entry;
  const int end = __shfl_sync(kFullWarp, lane_index() + length, last_lane_of(owners));
  for (int term = lane_index(); term < end; term += kWarpSize) {
    terms[term] = term_of(groups, arguments.gradient, groups.source(first + term));
  }
  if (entry.starts_run && length == 0) {
    entry.terms = -arguments.sums.counts[near / kRunChunk];
    terms[lane_index()].values =
        reinterpret_cast<const char*>(arguments.sums.slot(near / kRunChunk));
  }
  return entry;
}

template <int kWidth>
__device__ __forceinline__ Vector<kWidth> sum_run(const SinkArguments& arguments, const Term* terms,
                                                  int count, const Columns& columns) {
  if (count < 0) {
    return arguments.sums.total<kWidth>(reinterpret_cast<const float*>(terms->values), -count,
                                        columns.first);
  }
  constexpr int kInFlight = kRowsInFlightInRun * kWidthOf<float> / kWidth;
  Vector<kWidth> sum = 0.0F;
  add_terms<kInFlight>(sum, arguments.gradient, terms, count, 1, columns);
  return sum;
}

// The warp's groups, sized for this table, take its runs in turn.
template <class Lanes, class TableSink>
__device__ __forceinline__ void sink_runs(const SinkArguments& arguments, const TableSink& sink,
                                          int dim, unsigned first_entry, WarpMemory& memory,
                                          int run_count) {
  const LaneGroup group(divide_up(dim, Lanes::kWidth));
  TBE_NO_UNROLL
  for (int first = 0; first < run_count; first += group.groups) {
    const int index = first + group.index;
    const Run run = memory.runs[lesser(index, run_count - 1)];
    const Lanes lanes({group, index < run_count ? dim : 0, arguments.is_whole}, &memory + 1);
    sink.fetch(run.row, lanes);
#ifdef X_PREFETCH
    if (index + X_PREFETCH * group.groups < run_count) {
      const Run next = memory.runs[index + X_PREFETCH * group.groups];
      sink.prefetch(next.row, lanes);
      lanes.for_each_slice([&](const auto& slice) {
        if (slice.columns.count > 0)
          prefetch(memory.terms[next.first_term].values +
                   slice.columns.first * size_of(arguments.gradient.values.dtype));
      });
    }
#endif
    lanes.for_each_slice([&](const auto& slice) {
      if (slice.columns.count <= 0) return;
      slice.set_gradient(sum_run<Lanes::kWidth>(arguments, memory.terms + run.first_term, run.terms,
                                                slice.columns));
    });
    sink.take(run.row, first_entry + run.first_term, lanes);
  }
}

// A warp per window of sorted entries, which owns the runs that start there. It works through them
// table by table, and leaves the tables of another RowSize to that kernel.
template <class Sink, RowSize kSize>
__global__ void __launch_bounds__(kBlockThreads, X_BLOCKS)
    sink_rows(const SinkArguments arguments, const Sink sink) {
  const Groups& groups = arguments.groups;
  auto& memory = *reinterpret_cast<WarpMemory*>(reinterpret_cast<char*>(tbe_shared_memory) +
                                                warp_in_block() * arguments.warp_bytes);

  const auto first = static_cast<unsigned>(warp_index()) * arguments.window;
  const Entry entry = read_window(arguments, first, memory.terms);
  const int32_t own_table = entry.starts_run ? groups.table_of(entry.key) : -1;
  for (unsigned waiting = __ballot_sync(kFullWarp, entry.starts_run); waiting != 0;) {
    const int32_t index = __shfl_sync(kFullWarp, own_table, first_lane_of(waiting));
    const unsigned owners = __ballot_sync(kFullWarp, own_table == index);
    waiting &= ~owners;
    const Table table = groups.tables[index];
    if (row_size<Sink>(table.dim) != kSize) continue;
    if (own_table == index) {
      memory.runs[__popc(owners & ((1U << lane_index()) - 1))] = {
          entry.key - groups.first_keys[index], lane_index(), entry.terms};
    }
    __syncwarp();
    sink_runs<LanesFor<Sink, kSize>>(arguments, sink.for_table(table, index), table.dim, first,
                                     memory, __popc(owners));
    __syncwarp();
  }
}

template <RowSize kSize, class Sink>
void sink_tables_of_size(const Stream& stream, const Batch& batch, SinkArguments arguments,
                         const Sink& sink) {
  using Lanes = LanesFor<Sink, kSize>;
  static_assert(sizeof(WarpMemory) + Lanes::staged_bytes(kMaxDim) <= kSharedBytesPerBlock);
  int max_dim = 0;
  arguments.is_whole = true;
  for (const Segment& segment : batch.segments) {
    const Table& table = batch.tables[segment.table];
    if (!table.trainable || row_size<Sink>(table.dim) != kSize) continue;
    max_dim = greater(max_dim, table.dim);
    arguments.is_whole &= sink.is_whole(table, Lanes::kWidth);
  }
  if (max_dim == 0) return;
  arguments.warp_bytes = sizeof(WarpMemory) + Lanes::staged_bytes(max_dim);
  const int warps = lesser(kSharedBytesPerBlock / arguments.warp_bytes, kBlockWarps);
  stream.launch(sink_rows<Sink, kSize>,
                divide_up(arguments.groups.size, arguments.window) * kWarpSize,
                {warps * kWarpSize, warps * arguments.warp_bytes}, arguments, sink);
}

// Launches a kernel for each RowSize that the batch has.
template <class Sink>
void sink_groups(const Stream& stream, const Batch& batch, const Groups& groups,
                 const OutputGradient& gradient, const ChunkSums& sums, const Sink& sink) {
  const SinkArguments arguments = {
      groups, gradient, sums, stream.items_per_warp(groups.size, 2, knob("X_WINDOW", kWarpSize)),
      0,      false};
  sink_tables_of_size<RowSize::kOneVector>(stream, batch, arguments, sink);
  sink_tables_of_size<RowSize::kTwoVectors>(stream, batch, arguments, sink);
  sink_tables_of_size<RowSize::kStaged>(stream, batch, arguments, sink);
}

}  // namespace tbe::cuda
