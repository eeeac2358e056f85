// A warp's window on the sorted entries. The warp owns the runs that start there.
#pragma once

#include "long_runs.cuh"

namespace tbe::cuda {

// What the kernels that walk the runs are given.
struct Reduction {
  Groups groups;
  OutputGradient gradient;
  ChunkSums sums;
  int window;               // up to 32 entries
  const FaultTally* tally;  // if there is one, a batch with a fault is skipped
};

struct alignas(16) Run {
  Term first;  // for a long run, it points to the sums of the chunks
  int64_t row;
  int place;  // of its first entry in the window
  int terms;  // for a long run, minus its number of chunks; 0 for no run
};

// A warp's shared memory. A short run that starts in the window ends within the next 32 entries.
struct WindowMemory {
  Term terms[2 * kWarpSize];
  Run runs[kWarpSize];
};

// Finds the runs that start in the window from entry `first` on, and puts their terms into shared
// memory. Returns the run that starts at this lane's entry, with its key in place of its row.
__device__ __forceinline__ Run read_window(const Reduction& reduction, unsigned first,
                                           WindowMemory& memory) {
  const Groups& groups = reduction.groups;
  const auto size = static_cast<unsigned>(groups.size);
  const unsigned near = first + lane_index();
  const unsigned far = near + kWarpSize;
  Run run = {{}, 0, lane_index(), 0};
  bool is_new = false;
  bool is_new_far = false;
  groups.keys.visit([&](const auto* keys) {
    using Key = std::decay_t<decltype(*keys)>;
    // Before the first entry, the unsigned position wraps around to beyond the last.
    const auto key_at = [&](unsigned i) {
      return i < size ? __ldg(keys + i) : static_cast<Key>(groups.no_row);
    };
    const Key seen[] = {key_at(near - 1), key_at(near), key_at(far - 1), key_at(far)};
    run.row = seen[1];
    is_new = seen[0] != seen[1];
    is_new_far = seen[2] != seen[3];
  });
  const uint64_t far_starts = __ballot_sync(kFullWarp, is_new_far);
  const uint64_t starts = far_starts << kWarpSize | __ballot_sync(kFullWarp, is_new);
  const int length = __ffs(static_cast<int>(starts >> (lane_index() + 1)));  // 0 for a long run

  const bool owns_run = is_new && run.row != groups.no_row && lane_index() < reduction.window;
  const unsigned owners = __ballot_sync(kFullWarp, owns_run);
  if (owners == 0) return run;
  const int end = __shfl_sync(kFullWarp, lane_index() + length, highest_bit(owners));
  TBE_NO_UNROLL
  for (int place = lane_index(); place < end; place += kWarpSize) {
    memory.terms[place] = term_of(groups, reduction.gradient, groups.source(first + place));
  }
  if (owns_run && length > 0) {
    const Term& term = memory.terms[lane_index()];
    run.first = {term.values, term.scale};
    run.terms = length;
  } else if (owns_run) {
    run.first.values = reinterpret_cast<const char*>(reduction.sums.slot(near / kRunChunk));
    run.terms = -reduction.sums.counts[near / kRunChunk];
  }
  return run;
}

// Lists the runs of the lanes in `owners`. The other lanes fill the list up with row 0 and no
// terms, so that a group of lanes that is left without a run still has a row that it can address.
__device__ __forceinline__ void list_runs(unsigned owners, const Run& own, int64_t first_key,
                                          WindowMemory& memory) {
  const int owners_before = __popc(owners & ((1U << lane_index()) - 1));
  if ((owners >> lane_index() & 1) != 0) {
    memory.runs[owners_before] = {own.first, own.row - first_key, own.place, own.terms};
  } else {
    memory.runs[__popc(owners) + lane_index() - owners_before] = {};
  }
}

template <int kWidth>
__device__ __forceinline__ Vector<kWidth> sum_run(const Reduction& reduction,
                                                  const WindowMemory& memory, const Run& run,
                                                  const Columns& columns) {
  Vector<kWidth> sum = 0.0F;
  if (run.terms == 1 && reduction.gradient.is_plain) {  // as for most rows of a large table
    with_type(reduction.gradient.values.dtype, [&](auto type) {
      add_terms_as<decltype(type), 1, true>(sum, &run.first, 1, 1, columns, kNoClipping);
    });
  } else if (run.terms > 0) {
    constexpr int kInFlight = kRowsInFlightInRun * kWidthOf<float> / kWidth;
    add_terms<kInFlight>(sum, reduction.gradient, &memory.terms[run.place], run.terms, 1, columns);
  } else {
    const auto* chunks = reinterpret_cast<const float*>(run.first.values);
    sum = reduction.sums.total<kWidth>(chunks, -run.terms, columns.first);
  }
  return sum;
}

}  // namespace tbe::cuda
