// CUDA's extensions to C++: qualifiers, vector types and built-in variables.

#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's.
#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline __attribute__((always_inline))
// Empty, because libstdc++ writes __attribute__((__noinline__)).
#define __noinline__
// The only shared memory is `extern __shared__ uint4 tbe_shared_memory[];`. A local variable
// cannot be weak, so a static __shared__ array fails to compile instead of being private.
#define __shared__ __attribute__((weak))

inline float __fdividef(float a, float b) { return a / b; }
// NOLINTEND(bugprone-reserved-identifier)

struct alignas(8) uint2 {
  unsigned x, y;
};

struct uint3 {
  unsigned x, y, z;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

namespace tbe::emulator::detail {

struct BuiltIns {
  uint3 thread_index{};
  uint3 block_index{};
  dim3 block_dim;
  dim3 grid_dim;
};

// Describes the running thread; the scheduler rewrites it at each switch.
inline BuiltIns built_ins;

}  // namespace tbe::emulator::detail

inline constexpr const uint3& threadIdx = tbe::emulator::detail::built_ins.thread_index;
inline constexpr const uint3& blockIdx = tbe::emulator::detail::built_ins.block_index;
inline constexpr const dim3& blockDim = tbe::emulator::detail::built_ins.block_dim;
inline constexpr const dim3& gridDim = tbe::emulator::detail::built_ins.grid_dim;
inline constexpr int warpSize = 32;
