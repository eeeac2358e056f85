// A run longer than kRunChunk is cut into chunks, which are summed side by side before the sink
// adds up those sums.
#pragma once

#include "sum_gradients.cuh"
#include "warp.cuh"

namespace tbe::cuda {

// Like Groups::table_of, for a key that all lanes of the warp look up together.
__device__ __forceinline__ int32_t table_of(const Groups& groups, int64_t key) {
  return static_cast<int32_t>(last_that_holds(0, groups.table_count - 1, [&](unsigned table) {
    return __ldg(groups.first_keys + table) <= key;
  }));
}

// Chunks are counted from the start of their run, and the last takes the remainder too.
struct Chunks {
  unsigned length = kRunChunk;
  unsigned count;

  // About the root of the run's length, which bounds both the chunks and the sum over them.
  TBE_INLINE explicit Chunks(unsigned run_length) : count(run_length / kRunChunk) {
    for (; count > length; count /= 2) length *= 2;
  }
};

// A slot for each kRunChunk entries. A run's sums start at the slot of its first entry, and cannot
// reach those of the next long run.
struct ChunkSums {
  static constexpr int kWidest = kWidthOf<Float16>;

  float* values = nullptr;
  int* counts = nullptr;  // at a run's first slot, the number of its chunks
  int64_t stride = 0;

  void reserve(const Groups& groups, Scratch& scratch) {
    stride = round_up(groups.max_dim, kWidest);
    scratch.reserve(groups.size / kRunChunk * stride, &values);
    scratch.reserve(groups.size / kRunChunk, &counts);
  }

  [[nodiscard]] TBE_INLINE float* slot(int64_t index) const { return values + index * stride; }

  // Adds up some columns of `count` slots, from `first` on.
  template <int kWidth>
  [[nodiscard]] __device__ __forceinline__ Vector<kWidth> total(const float* first, int count,
                                                                int column) const {
    constexpr int kInFlight = kRowsInFlightInRun * kWidthOf<float> / kWidth;
    Vector<kWidth> sum = 0.0F;
    TBE_NO_UNROLL
    for (first += column; count > 0; count -= kInFlight, first += kInFlight * stride) {
      Packed<float, kWidth> loaded[kInFlight] = {};
      TBE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (i >= count) break;
        loaded[i] = load_packed<kWidth, Access::kReadOnly, true>(first + i * stride);
      }
      TBE_UNROLL
      for (int i = 0; i < kInFlight; ++i) sum += loaded[i].unpack();
    }
    return sum;
  }
};

// The warp's groups each sum every n-th of the entries, and then add up their sums.
__device__ __forceinline__ void sum_chunk(const Groups& groups, const OutputGradient& gradient,
                                          int dim, unsigned begin, unsigned end, float* target) {
  constexpr int kWidth = kWidthOf<float>;
  Term* const terms = reinterpret_cast<Term*>(tbe_shared_memory) + threadIdx.x - lane_index();
  const LaneGroup group(divide_up(dim, kWidth));
  for (int first_column = 0; first_column < dim; first_column += kWarpSize * kWidth) {
    const int column = first_column + group.rank * kWidth;
    const Columns columns = {column, lesser(dim - column, kWidth)};
    Vector<kWidth> sum = 0.0F;
    for (unsigned first = begin; first < end; first += kWarpSize) {
      const auto count = static_cast<int>(lesser<unsigned>(end - first, kWarpSize));
      __syncwarp();
      if (lane_index() < count) {
        terms[lane_index()] = term_of(groups, gradient, groups.source(first + lane_index()));
      }
      __syncwarp();
      if (columns.count <= 0) continue;
      add_terms<kRowsInFlightInChunk>(sum, gradient, terms + group.index, count - group.index,
                                      group.groups, columns);
    }
    sum = Vector<kWidth>::of([&](int i) { return group.sum_across_groups(sum[i]); });
    if (columns.count > 0 && group.index == 0) store_vector<true>(target + column, sum);
  }
}

// No chunk is shorter than a cell of kRunChunk entries. So at most one starts in a cell, and that
// one belongs to the run of the cell's last entry.
__device__ __forceinline__ void sum_chunk_of_cell(const Groups& groups,
                                                  const OutputGradient& gradient,
                                                  const ChunkSums& sums, unsigned cell) {
  const unsigned first = cell * kRunChunk;
  const unsigned last = first + kRunChunk - 1;
  const int64_t key = groups.keys[last];
  const auto reach = [&](unsigned limit, int direction) {
    return last_that_holds_nearby(
        limit, [&](unsigned distance) { return groups.keys[last + direction * distance] == key; });
  };
  const unsigned run_begin = last - reach(last, -1);
  const unsigned run_end = last + reach(groups.size - 1 - last, 1) + 1;
  if (run_end - run_begin <= kRunChunk) return;

  const Chunks chunks(run_end - run_begin);
  const unsigned chunk = (last - run_begin) / chunks.length;
  const unsigned begin = run_begin + chunk * chunks.length;
  if (begin < first || chunk == chunks.count) return;
  const unsigned slot = run_begin / kRunChunk + chunk;
  if (chunk == 0 && lane_index() == 0) sums.counts[slot] = static_cast<int>(chunks.count);
  sum_chunk(groups, gradient, groups.tables[table_of(groups, key)].dim, begin,
            chunk == chunks.count - 1 ? run_end : begin + chunks.length, sums.slot(slot));
}

// A long run reaches half a chunk to one side or the other of each of its entries.
__device__ __forceinline__ bool may_end_in_a_long_run(const Groups& groups, int64_t cell) {
  const int64_t last = (cell + 1) * kRunChunk - 1;
  if (last >= groups.size) return false;
  const int64_t key = groups.keys[last];
  const int64_t before = groups.keys[last - kRunChunk / 2];
  const int64_t after = groups.keys[lesser(last + kRunChunk / 2, groups.size - 1)];
  return key != groups.no_row && (before == key || after == key);
}

// Each warp takes up to 32 cells that lie far apart, so that all get a share of a hot row. A lane
// tests each cell, and then the warp sums the chunks. The first thread also runs `prologue`.
template <class Prologue>
__global__ void __launch_bounds__(kBlockThreads, blocks_with_registers(80))
    sum_chunks_of_rows(const Groups groups, const OutputGradient gradient, const ChunkSums sums,
                       int64_t warps, const __grid_constant__ Prologue prologue) {
  if (thread_index() == 0) prologue();
  const int64_t warp = warp_index();
  if (warp >= warps) return;
  unsigned lanes =
      __ballot_sync(kFullWarp, may_end_in_a_long_run(groups, warp + lane_index() * warps));
  for (; lanes != 0; lanes &= lanes - 1) {
    sum_chunk_of_cell(groups, gradient, sums, warp + lowest_bit(lanes) * warps);
  }
}

// `prologue` is for work that would otherwise take a launch of its own before the sink.
template <class Prologue>
void sum_long_runs(const Stream& stream, const Groups& groups, const OutputGradient& gradient,
                   const ChunkSums& sums, const Prologue& prologue) {
  const int64_t cells = groups.size / kRunChunk;
  const int cells_per_warp = stream.items_per_warp(cells / kWavesOfChunks, 1, kWarpSize);
  const auto warps = greater<int64_t>(divide_up(cells, cells_per_warp), 1);
  stream.launch(sum_chunks_of_rows<Prologue>, warps * kWarpSize,
                {kBlockThreads, kBlockThreads * static_cast<int>(sizeof(Term))}, groups, gradient,
                sums, warps, prologue);
}

}  // namespace tbe::cuda
