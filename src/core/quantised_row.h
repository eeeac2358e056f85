// A quantised row, in FBGEMM's layout: an FP16 scale, an FP16 bias, and a code for each column,
// from the low bits of each byte up. A column's value is scale * code + bias.
#pragma once

#include <type_traits>

#include "core/table.h"

namespace tbe {

// Stands where a row's element type does.
template <int kBits>
struct Code {};

constexpr int kScaleAndBiasBytes = 4;
constexpr float kLargestFloat16 = 65504.0F;

// A kernel reads whole vectors of codes, and so up to this many bytes past a table's last row.
constexpr int kBytesReadPastRows = 16;

template <class T>
inline constexpr int kBitsOf = 8 * sizeof(T);
template <int kBits>
inline constexpr int kBitsOf<Code<kBits>> = kBits;

template <class T>
inline constexpr bool kIsCode = std::is_empty_v<T>;

// Like with_type, but for rows that have codes unless `code_bits` is 0.
template <class Body>
TBE_INLINE decltype(auto) with_row_type(DType dtype, int code_bits, Body&& body) {
  if (code_bits == 8) return body(Code<8>{});
  if (code_bits == 4) return body(Code<4>{});
  if (code_bits == 2) return body(Code<2>{});
  return with_type(dtype, body);
}

// Quantised rows are padded, so that each one's scale and bias are an aligned word.
TBE_INLINE constexpr int packed_row_bytes(DType dtype, int code_bits, int dim) {
  if (code_bits == 0) return dim * size_of(dtype);
  return kScaleAndBiasBytes + 4 * divide_up(dim * code_bits, 32);
}

// The nearest FP16 that is not above `value`.
TBE_INLINE Float16 float16_below(float value) {
  constexpr uint16_t kSign = 0x8000;
  const auto nearest = from_float<Float16>(value);
  if (to_float(nearest) <= value) return nearest;
  return {static_cast<uint16_t>(nearest.bits + ((nearest.bits & kSign) != 0 ? 1 : -1))};
}

// The bias is rounded down and the scale up, so the codes span the whole row, and no value is off
// by more than half the scale. The values must be finite, and within the range of FP16.
template <int kBits, class Values>
TBE_INLINE void quantise_row(const Values& value_at, int dim, uint32_t* words) {
  constexpr float kLargestCode = (1 << kBits) - 1;
  constexpr int kCodesPerWord = 32 / kBits;
  float low = value_at(0);
  float high = low;
  TBE_NO_UNROLL
  for (int column = 1; column < dim; ++column) {
    const float value = value_at(column);
    low = lesser(low, value);
    high = greater(high, value);
  }
  const Float16 bias_bits = float16_below(low);
  const float bias = to_float(bias_bits);
  const float scale = fabsf(to_float(float16_below((bias - high) / kLargestCode)));
  *words++ = from_float<Float16>(scale).bits | static_cast<uint32_t>(bias_bits.bits) << 16;

  const float inverse = scale == 0 ? 0 : 1 / scale;
  TBE_NO_UNROLL
  for (int first = 0; first < dim; first += kCodesPerWord) {
    uint32_t word = 0;
    TBE_NO_UNROLL
    for (int i = 0; i < lesser(kCodesPerWord, dim - first); ++i) {
      const float half_up = lesser((value_at(first + i) - bias) * inverse + 0.5F, kLargestCode);
      word |= static_cast<uint32_t>(static_cast<int>(half_up)) << (i * kBits);
    }
    *words++ = word;
  }
}

// Writes value_at(0) to value_at(dim - 1) as a row of the type that `type` has.
template <class Values>
TBE_INLINE void pack_row(const Values& value_at, int dim, const RowArray& type, void* row) {
  with_row_type(type.dtype, type.code_bits, [&](auto element) TBE_LAMBDA {
    using T = decltype(element);
    if constexpr (kIsCode<T>) {
      quantise_row<kBitsOf<T>>(value_at, dim, static_cast<uint32_t*>(row));
    } else {
      TBE_NO_UNROLL
      for (int column = 0; column < dim; ++column) {
        static_cast<T*>(row)[column] = from_float<T>(value_at(column));
      }
    }
  });
}

}  // namespace tbe
