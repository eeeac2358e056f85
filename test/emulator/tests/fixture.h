// What the emulator's own tests share.

#pragma once

#include <cuda_runtime.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <string>

#include "emulator/emulator.h"

extern __shared__ uint4 tbe_shared_memory[];  // NOLINT(modernize-avoid-c-arrays)

namespace tbe::emulator {

inline constexpr unsigned kAllLanes = ~0U;

// Makes a test independent of the environment and of the tests before it.
class EmulatorTest : public testing::Test {
 protected:
  EmulatorTest() { set_seed(0); }
};

struct Shape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
};

// The kernel is a lambda, to keep it beside what the test expects of it.
template <class Kernel>
void launch(const Shape& shape, Kernel kernel) {
  const cudaLaunchConfig_t config{shape.grid, shape.block, shape.shared_bytes, nullptr, nullptr, 0};
  void (*const entry)(Kernel) = [](Kernel body) { body(); };
  ASSERT_EQ(cudaLaunchKernelEx(&config, entry, kernel), cudaSuccess);
}

template <class Kernel>
std::string fault_of(const Shape& shape, Kernel kernel) {
  try {
    launch(shape, kernel);
  } catch (const Fault& fault) {
    return fault.what();
  }
  return "no fault";
}

template <class T>
T* shared() {
  return reinterpret_cast<T*>(tbe_shared_memory);
}

inline int thread() { return static_cast<int>(threadIdx.x); }

}  // namespace tbe::emulator
