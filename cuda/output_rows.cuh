// How the kernels address the output, and its gradient.
#pragma once

#include "vector.cuh"

namespace tbe::cuda {

// Whether each of the segment's rows in `batch.output` is a number of aligned 16-byte vectors.
inline bool has_whole_vectors(const Batch& batch, const Segment& segment) {
  const int64_t elements =
      segment.output_offset | segment.output_stride | batch.tables[segment.table].dim;
  return (reinterpret_cast<uintptr_t>(batch.output.data) | elements * size_of(batch.output.dtype)) %
             16 ==
         0;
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
        is_plain(max_gradient == kNoClipping) {
    for (const Segment& segment : batch.segments) is_plain &= has_whole_vectors(batch, segment);
  }

  [[nodiscard]] TBE_INLINE const char* at(int64_t element) const {
    return values.at(gap == 0 ? element : element + element / output_stride * gap);
  }
};

}  // namespace tbe::cuda
