#pragma once

#include <cstring>

// Always inlined: the CPU kernels are compiled once per instruction set, and the linker would
// merge out-of-line copies across them.
#ifdef __CUDACC__
#define TBE_INLINE __host__ __device__ __forceinline__
#define TBE_LAMBDA
#define TBE_UNROLL _Pragma("unroll")
#define TBE_NO_UNROLL _Pragma("unroll 1")
#else
#define TBE_INLINE inline __attribute__((always_inline))
#define TBE_LAMBDA __attribute__((always_inline))
#define TBE_UNROLL _Pragma("GCC unroll 16")
#define TBE_NO_UNROLL
#endif

#define TBE_EXPORT __attribute__((visibility("default")))

namespace tbe {

// Passes a type to a generic lambda.
template <class T>
struct Tag {
  using Type = T;
};

template <class To, class From>
TBE_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// By value and always inlined, unlike std::min and std::max.
template <class T>
TBE_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TBE_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T, class U>
TBE_INLINE constexpr T divide_up(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
TBE_INLINE constexpr T round_up(T value, U multiple) {
  return divide_up(value, multiple) * multiple;
}

// The number of bits that `value` needs.
constexpr int bit_width(unsigned long long value) {
  return value == 0 ? 0 : 64 - __builtin_clzll(value);
}

}  // namespace tbe
