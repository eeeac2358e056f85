// The inner loops, compiled once per instruction set. They take plain structs and allocate
// nothing; what to run where is decided by code that is compiled once.
#pragma once

#include "core/backend.h"
#include "cpu/decay_factors.h"

namespace tbe::cpu {

// Pointers past the last row that a kernel may read, to prefetch without testing for the end.
constexpr int kMaxRowsAhead = 64;

// Rows to read, in order.
struct RowList {
  const void* const* rows;  // followed by kMaxRowsAhead more
  const float* scales;      // one per row, or null for all ones
  DType dtype;
  int dim;
  bool starts_on_cache_lines;
  int code_bits = 0;  // if set, the rows are quantised; only `pool` takes those
};

// Bag b sums the rows from bounds[b] - bounds[0] to bounds[b + 1] - bounds[0].
struct PoolTask {
  RowList source;
  const int64_t* bounds;  // null: each row is a bag
  int64_t bags;
  bool average;
  Output output;  // of the first bag
  int64_t output_stride;
  bool bypass_cache;  // only for FP32 rows made of whole, aligned cache lines

  [[nodiscard]] TBE_INLINE bool writes_whole_lines() const {
    const uintptr_t bits = reinterpret_cast<uintptr_t>(output.data) |
                           output_stride * sizeof(float) | source.dim * sizeof(float);
    return output.dtype == DType::kFloat32 && bits % 64 == 0;
  }
};

// The dot product of each row of a bag with the bag's clipped gradient, which is in `output`.
struct DotTask {
  PoolTask bags;
  float max_gradient;
  float* products;
};

// Copies rows of the output's gradient next to each other: multiplied by the factor, clipped and,
// if there are bounds, divided by the length of their bag.
struct PackTask {
  Output source;
  int64_t source_stride;
  int64_t rows;
  int dim;
  float max_gradient;
  const int64_t* bounds;
  Output target;
  const int32_t* chosen = nullptr;  // which rows of the source; by default its first ones
  float factor = 1;
};

// A looked-up id: its row in the high bits, and where its gradient comes from in the low ones.
using Entry = uint64_t;

struct WeightedSource {
  uint32_t gradient_row;
  float weight;
};

// The gradients that the entries of one table refer to.
struct GradientRows {
  const float* base;
  int64_t stride;
  int dim;
  int source_bits;
  const WeightedSource* weighted;  // if set, the low bits of an entry index this, not the rows
  bool likely_cached;
};

constexpr int64_t kMaxSpanEntries = 2048;

// Whole runs of equal rows, sorted by row; at most kMaxSpanEntries runs.
struct Span {
  const Entry* entries;
  int64_t size;
  GradientRows gradients;
  const Table* table;
  int32_t table_index;
};

// Where the sparse gradient of a span goes.
struct SparseTarget {
  SparseGradientOptions::Placement placement;
  SparseGradient first;
};

// A new row of a stored table: column c is uniform from `lower` on, by the bits of mix(key, c).
struct FirstWeights {
  uint64_t key;
  int dim;
  DType dtype;
  float lower;
  float width;
};

struct Kernels {
  void (*pool)(const PoolTask& task);
  void (*dot)(const DotTask& task);
  void (*pack)(const PackTask& task);
  void (*sum_entries)(const GradientRows& gradients, const Entry* entries, int64_t size,
                      float* sum);
  void (*update_rows)(const Span& span, const UpdateOptions& options, const DecayFactors& decay);
  void (*write_gradients)(const Span& span, const SparseTarget& target);
  void (*draw_weights)(const FirstWeights& row, void* weights);
};

}  // namespace tbe::cpu
