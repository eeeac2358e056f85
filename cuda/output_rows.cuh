// How the kernels address the output, and its gradient.
#pragma once

#include "vector.cuh"

namespace tbe::cuda {

// Whether every row of `batch.output` is a number of aligned vectors, for any width of vector
// that divides its dim.
inline bool has_whole_vectors(const Batch& batch) {
  const int size = size_of(batch.output.dtype);
  auto bits = static_cast<int64_t>(reinterpret_cast<uintptr_t>(batch.output.data));
  for (const Segment& segment : batch.segments) {
    bits |=
        (segment.output_offset | segment.output_stride | batch.tables[segment.table].dim) * size;
  }
  return bits % 16 == 0;
}

// The output's gradient, addressed by elements of the output. It may be a slice of a wider matrix,
// whose rows are further apart.
struct OutputGradient {
  Output values;
  int64_t output_stride;
  int64_t gap;  // the elements by which its stride is the greater
  float limit;
  bool is_plain;  // whole vectors, and no clipping

  OutputGradient(const Batch& batch, int64_t output_stride, float max_gradient)
      : values(batch.output),
        output_stride(output_stride),
        gap(batch.segments.empty() ? 0 : batch.segments[0].output_stride - output_stride),
        limit(max_gradient),
        is_plain(has_whole_vectors(batch) && max_gradient == kNoClipping) {}

  [[nodiscard]] TBE_INLINE const char* at(int64_t element) const {
    return values.at(gap == 0 ? element : element + element / output_stride * gap);
  }
};

}  // namespace tbe::cuda
