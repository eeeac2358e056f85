// Stands in for CUB's device-wide scan.

#pragma once

#include <cstddef>
#include <type_traits>

#include "cuda_runtime.h"
#include "emulator/cub_support.h"

namespace cub {

struct DeviceScan {
  template <class Input, class Output, class Op, class Count>
  static cudaError_t InclusiveScan(void* storage, size_t& storage_bytes, Input input, Output output,
                                   Op op, Count count, cudaStream_t stream = nullptr) {
    using tbe::emulator::detail::claim_temporary_storage;
    if (!claim_temporary_storage("InclusiveScan", storage, storage_bytes, count, stream) ||
        count == 0) {
      return cudaSuccess;
    }

    tbe::emulator::detail::enqueue(stream, [=] {
      // As in CUB, the operator decides the accumulator's type; the output does not.
      std::decay_t<decltype(op(input[0], input[0]))> total = input[0];
      output[0] = total;
      for (Count i = 1; i < count; ++i) {
        total = op(total, input[i]);
        output[i] = total;
      }
    });
    return cudaSuccess;
  }
};

}  // namespace cub
