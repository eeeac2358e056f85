// NVIDIA's cuEmbed behind a C function. tbe_bench/cuembed.py compiles it, given cuEmbed's headers.
#include <cuda_fp16.h>

#include <cstdint>

#include "cuembed/include/embedding_lookup.cuh"

// The output has the table's type. Without `offsets`, it is the row of each of `bags` ids.
extern "C" void cuembed_forward(const void* table, bool is_half, int dim, const int64_t* ids,
                                const int64_t* offsets, int bags, void* output, void* stream) {
  const bool pools = offsets != nullptr;
  const auto forward = [&](auto type) {
    using T = decltype(type);
    cuembed::EmbeddingForward(static_cast<const T*>(table), dim, ids, offsets, nullptr, bags,
                              pools ? 0 : 1,
                              pools ? cuembed::CombineMode::kSum : cuembed::CombineMode::kConcat,
                              static_cast<T*>(output), static_cast<cudaStream_t>(stream));
  };
  is_half ? forward(__half{}) : forward(float{});
}
