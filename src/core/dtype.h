// The floating-point storage types. Arithmetic is always FP32.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/portability.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace tbe {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16 };

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

TBE_INLINE constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Calls `body` with a value of the type that `dtype` names.
template <class Body>
TBE_INLINE decltype(auto) with_type(DType dtype, Body&& body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kFloat16) return body(Float16{});
  return body(BFloat16{});
}

// What generic code needs to know of V, a float or a back end's vector of floats.
template <class V>
struct VectorTraits;

template <>
struct VectorTraits<float> {
  using Bits = uint32_t;
  static TBE_INLINE float sqrt(float value) { return sqrtf(value); }
};

template <class V>
using BitsOf = typename VectorTraits<V>::Bits;

template <class V>
TBE_INLINE V square_root(const V& value) {
  return VectorTraits<V>::sqrt(value);
}

// a * b + c. A CPU's compiler fuses this by itself; the CUDA vector has an overload that does.
template <class V>
TBE_INLINE V multiply_add(const V& a, const V& b, const V& c) {
  return c + a * b;
}

// Clamps to ±limit and keeps NaN.
template <class V>
TBE_INLINE V clip(V value, float limit) {
  const V high = V{} + limit;
  const V below_high = value > high ? high : value;
  return below_high < -high ? -high : below_high;
}

constexpr uint32_t kMagnitudeMask = 0x7fffffff;
constexpr uint32_t kInfinityBits = 0x7f800000;
constexpr float kSmallestNormalFloat16 = 0x1p-14F;

// Conversions without branches, so that they serve scalars and vectors. Each 16-bit value lies
// in the low half of a 32-bit lane. `narrow` rounds to the nearest, ties to even.
template <class V>
TBE_INLINE V widen(BitsOf<V> bits, BFloat16 /*from*/) {
  return bit_cast<V>(bits << 16);
}

template <class V>
TBE_INLINE BitsOf<V> narrow(V value, BFloat16 /*to*/) {
  const auto bits = bit_cast<BitsOf<V>>(value);
  const auto rounded = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
  return (bits & kMagnitudeMask) > kInfinityBits ? (bits >> 16) | 0x40U : rounded;
}

template <class V>
TBE_INLINE V widen(BitsOf<V> bits, Float16 /*from*/) {
  constexpr uint32_t kRebias = 112U << 23;
  const auto magnitude = (bits & 0x7fffU) << 13;
  const auto normal = magnitude + kRebias;
  const auto subnormal =
      bit_cast<BitsOf<V>>(bit_cast<V>(normal + (1U << 23)) - kSmallestNormalFloat16);
  const auto finite = magnitude < (1U << 23) ? subnormal : normal;
  const auto any = magnitude >= (31U << 23) ? normal + kRebias : finite;
  return bit_cast<V>(any | ((bits & 0x8000U) << 16));
}

template <class V>
TBE_INLINE BitsOf<V> narrow(V value, Float16 /*to*/) {
  using Bits = BitsOf<V>;
  const auto bits = bit_cast<Bits>(value);
  const auto magnitude = bits & kMagnitudeMask;
  const auto normal = (magnitude - (112U << 23) + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
  // Next to 0.5, floats are spaced as the subnormals are, so the addition does the rounding.
  const auto subnormal = bit_cast<Bits>(bit_cast<V>(magnitude) + 0.5F) - (126U << 23);
  const auto finite = magnitude < (113U << 23) ? subnormal : normal;
  const auto special = magnitude > kInfinityBits ? Bits{} + 0x7e00U : Bits{} + 0x7c00U;
  return (magnitude >= (143U << 23) ? special : finite) | ((bits >> 16) & 0x8000U);
}

TBE_INLINE float to_float(float value) { return value; }

TBE_INLINE float to_float(BFloat16 value) { return widen<float>(value.bits, value); }

TBE_INLINE float to_float(Float16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  return widen<float>(value.bits, value);
#endif
}

template <class T>
TBE_INLINE T from_float(float value) {
  return T{static_cast<uint16_t>(narrow(value, T{}))};
}

template <>
TBE_INLINE float from_float<float>(float value) {
  return value;
}

#ifdef __CUDA_ARCH__
template <>
TBE_INLINE Float16 from_float<Float16>(float value) {
  return {__half_as_ushort(__float2half_rn(value))};
}

template <>
TBE_INLINE BFloat16 from_float<BFloat16>(float value) {
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
}
#endif

}  // namespace tbe
