// Lets the loops of sum_rows.h read a quantised row as they read one of floats.
#pragma once

#include "core/quantised_row.h"
#include "cpu/simd.h"

namespace tbe::cpu::TBE_CPU_TARGET {

// Like a pointer to one of the row's columns. It moves by whole vectors.
template <int kBits>
struct CodePointer {
  const uint8_t* codes;
  Floats scale;
  Floats bias;

  static TBE_INLINE CodePointer to_row(const void* row) {
    const auto* bytes = static_cast<const uint8_t*>(row);
    uint32_t both;
    memcpy(&both, bytes, sizeof both);
#if defined(__AVX2__)
    const __m128 pair = _mm_cvtph_ps(_mm_cvtsi32_si128(static_cast<int>(both)));
#else
    const auto pair = widen<Floats>(Words{both & 0xffffU, both >> 16}, Float16{});
#endif
    // Unlike adding zero, subtracting it changes no value, so only the broadcast is left.
    return {bytes + kScaleAndBiasBytes, pair[0] - Floats{}, pair[1] - Floats{}};
  }

  TBE_INLINE CodePointer operator+(int64_t columns) const {
    return {codes + static_cast<uint64_t>(columns) / (8 / kBits), scale, bias};
  }
};

// The product of a scale and a code is exact, so all instruction sets give the same bits.
template <int kBits>
TBE_INLINE Floats load(const CodePointer<kBits>& source) {
  const auto value_of = [&](Words codes) TBE_LAMBDA {
    return source.scale * __builtin_convertvector(bit_cast<Ints>(codes), Floats) + source.bias;
  };
  const auto word = [&](int index) TBE_LAMBDA {
    uint32_t bits;
    memcpy(&bits, source.codes + index * sizeof bits, sizeof bits);
    return Words{} + bits;
  };
  constexpr uint32_t kCodeMask = (1U << kBits) - 1;
  [[maybe_unused]] const auto* bytes = reinterpret_cast<const void*>(source.codes);
#if defined(__AVX512F__)
  if constexpr (kBits == 8) {
    return value_of(bit_cast<Words>(
        _mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128(static_cast<const __m128i*>(bytes)))));
  }
  // A vector holds the values of all codes, and the low four bits of each lane pick one of them.
  const Words words = kBits == 4 ? (first_lanes(kLanes / 2) ? word(0) : word(1)) : word(0);
  const Words codes = words >> (lane_numbers() * kBits % 32);
  return _mm512_maskz_permutexvar_ps(0xffff, bit_cast<__m512i>(codes),
                                     value_of(lane_numbers() & kCodeMask));
#elif defined(__AVX2__)
  if constexpr (kBits == 8) {
    return value_of(
        bit_cast<Words>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(bytes)))));
  }
  const Words codes = word(0) >> (lane_numbers() * kBits);
  if constexpr (kBits == 4) return value_of(codes & kCodeMask);
  return _mm256_permutevar_ps(value_of(lane_numbers() & kCodeMask), bit_cast<__m256i>(codes));
#else
  Words words;
  TBE_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) words[lane] = word(lane * kBits / 32)[0];
  return value_of(words >> (lane_numbers() * kBits % 32) & kCodeMask);
#endif
}

// The other lanes hold whatever follows the row, and are never stored.
template <int kBits>
TBE_INLINE Floats load_first(const CodePointer<kBits>& source, int /*count*/) {
  return load(source);
}

}  // namespace tbe::cpu::TBE_CPU_TARGET
