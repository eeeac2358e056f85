// The vector type of the instruction set that this file is compiled for. Everything that differs
// between instruction sets is here, in a namespace of that set's own.
#pragma once

#include <type_traits>

#include "core/dtype.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace tbe::cpu::TBE_CPU_TARGET {

constexpr int kLanes = TBE_CPU_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

}  // namespace tbe::cpu::TBE_CPU_TARGET

template <>
struct tbe::VectorTraits<tbe::cpu::TBE_CPU_TARGET::Floats> {
  using Floats = cpu::TBE_CPU_TARGET::Floats;
  using Bits = cpu::TBE_CPU_TARGET::Words;

  static TBE_INLINE Floats sqrt(Floats value) {
#if defined(__AVX512F__)
    return _mm512_maskz_sqrt_ps(0xffff, value);
#elif defined(__AVX2__)
    return _mm256_sqrt_ps(value);
#else
    TBE_UNROLL
    for (int lane = 0; lane < cpu::TBE_CPU_TARGET::kLanes; ++lane) value[lane] = sqrtf(value[lane]);
    return value;
#endif
  }
};

namespace tbe::cpu::TBE_CPU_TARGET {

TBE_INLINE Words lane_numbers() {
  constexpr uint32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Words numbers;
  memcpy(&numbers, kNumbers, sizeof numbers);
  return numbers;
}

TBE_INLINE Ints first_lanes(int count) { return bit_cast<Ints>(lane_numbers()) < count; }

template <class V>
TBE_INLINE float sum_lanes(V value) {
  constexpr int kCount = sizeof(V) / sizeof(float);
  if constexpr (kCount == 4) {
    value += __builtin_shufflevector(value, value, 2, 3, 2, 3);
    return value[0] + value[1];
  } else if constexpr (kCount == 8) {
    return sum_lanes(__builtin_shufflevector(value, value, 0, 1, 2, 3) +
                     __builtin_shufflevector(value, value, 4, 5, 6, 7));
  } else {
    return sum_lanes(__builtin_shufflevector(value, value, 0, 1, 2, 3, 4, 5, 6, 7) +
                     __builtin_shufflevector(value, value, 8, 9, 10, 11, 12, 13, 14, 15));
  }
}

// How a whole vector of T lies in memory.
template <class T>
using Stored = std::conditional_t<std::is_same_v<T, float>, Floats, Halves>;

template <class T>
TBE_INLINE Floats decode(Stored<T> stored) {
  if constexpr (std::is_same_v<T, float>) {
    return stored;
  } else {
#if defined(__AVX512F__)
    const auto bits = bit_cast<__m256i>(stored);
    if constexpr (std::is_same_v<T, Float16>) return _mm512_maskz_cvtph_ps(0xffff, bits);
    return widen<Floats>(bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, bits)), T{});
#elif defined(__AVX2__)
    const auto bits = bit_cast<__m128i>(stored);
    if constexpr (std::is_same_v<T, Float16>) return _mm256_cvtph_ps(bits);
    return widen<Floats>(bit_cast<Words>(_mm256_cvtepu16_epi32(bits)), T{});
#else
    return widen<Floats>(__builtin_convertvector(stored, Words), T{});
#endif
  }
}

template <class T>
TBE_INLINE Stored<T> encode(Floats value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    if constexpr (std::is_same_v<T, Float16>) {
#if defined(__AVX512F__)
      return bit_cast<Halves>(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
      return bit_cast<Halves>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#endif
    }
    return __builtin_convertvector(narrow(value, T{}), Halves);
  }
}

template <class T>
TBE_INLINE Floats load(const T* source) {
  Stored<T> stored;
  memcpy(&stored, source, sizeof stored);
  return decode<T>(stored);
}

template <class T>
TBE_INLINE void store(T* target, Floats value) {
  const Stored<T> stored = encode<T>(value);
  memcpy(static_cast<void*>(target), &stored, sizeof stored);
}

// Copies fewer than kLanes elements, in pieces of fixed size so that no call is needed.
template <class T>
TBE_INLINE void copy_few(void* target, const void* source, int count) {
  size_t done = 0;
  TBE_UNROLL
  for (int piece = kLanes / 2; piece > 0; piece /= 2) {
    if ((count & piece) == 0) continue;
    memcpy(static_cast<char*>(target) + done, static_cast<const char*>(source) + done,
           piece * sizeof(T));
    done += piece * sizeof(T);
  }
}

// The next two touch only the first `count` elements, with 0 < count < kLanes. Other lanes are 0.
template <class T>
TBE_INLINE Floats load_first(const T* source, int count) {
#if defined(__AVX512F__)
  const auto mask = static_cast<__mmask16>((1U << count) - 1);
  if constexpr (std::is_same_v<T, float>) {
    // A masked access still waits for the cache line of its unused lanes, so a half is read as one.
    if (count == kLanes / 2) return _mm512_maskz_broadcast_f32x8(mask, _mm256_loadu_ps(source));
    return _mm512_maskz_loadu_ps(mask, source);
  } else {
    return decode<T>(bit_cast<Halves>(_mm256_maskz_loadu_epi16(mask, source)));
  }
#else
#if defined(__AVX2__)
  if constexpr (std::is_same_v<T, float>) {
    return _mm256_maskload_ps(source, bit_cast<__m256i>(first_lanes(count)));
  } else if (count % 2 == 0) {
    const __m128i pairs = _mm_cmpgt_epi32(_mm_set1_epi32(count), _mm_setr_epi32(0, 2, 4, 6));
    return decode<T>(
        bit_cast<Halves>(_mm_maskload_epi32(reinterpret_cast<const int*>(source), pairs)));
  }
#endif
  Stored<T> stored = {};
  copy_few<T>(&stored, source, count);
  return decode<T>(stored);
#endif
}

template <class T>
TBE_INLINE void store_first(T* target, Floats value, int count) {
  const Stored<T> stored = encode<T>(value);
#if defined(__AVX512F__)
  const auto mask = static_cast<__mmask16>((1U << count) - 1);
  if constexpr (std::is_same_v<T, float>) {
    if (count == kLanes / 2)
      return _mm256_storeu_ps(target, _mm512_maskz_extractf32x8_ps(0xff, stored, 0));
    _mm512_mask_storeu_ps(target, mask, stored);
  } else {
    _mm256_mask_storeu_epi16(target, mask, bit_cast<__m256i>(stored));
  }
#else
  copy_few<T>(target, &stored, count);  // AVX2's masked store is slow on AMD's cores
#endif
}

// Appends the key and the position of each entry whose key, entry >> shift, differs from the one
// before it. It may write kLanes / 2 past the last. Returns how many of the entries it has read,
// which is none where vectors cannot be compressed.
TBE_INLINE int64_t append_key_changes([[maybe_unused]] const uint64_t* entries,
                                      [[maybe_unused]] int64_t size, [[maybe_unused]] int shift,
                                      [[maybe_unused]] int64_t* keys,
                                      [[maybe_unused]] int32_t* positions,
                                      [[maybe_unused]] int& count) {
  int64_t read = 0;
#if defined(__AVX512F__)
  __m512i before = _mm512_set1_epi64(-1);
  __m256i at = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  for (; read + 8 <= size; read += 8) {
    const __m512i own =
        _mm512_maskz_srl_epi64(0xff, _mm512_loadu_si512(entries + read), _mm_cvtsi32_si128(shift));
    const __mmask8 changes =
        _mm512_cmpneq_epi64_mask(own, _mm512_maskz_alignr_epi64(0xff, own, before, 7));
    _mm512_storeu_si512(keys + count, _mm512_maskz_compress_epi64(changes, own));
    _mm256_storeu_epi32(positions + count, _mm256_maskz_compress_epi32(changes, at));
    at = _mm256_add_epi32(at, _mm256_set1_epi32(8));
    count += __builtin_popcount(changes);
    before = own;
  }
#endif
  return read;
}

// Stores to an aligned vector without reading its cache line first. Needs finish_streaming().
TBE_INLINE void stream(float* target, Floats value) {
#if defined(__AVX512F__)
  _mm512_stream_ps(target, value);
#elif defined(__AVX2__)
  _mm256_stream_ps(target, value);
#else
  store(target, value);
#endif
}

TBE_INLINE void finish_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

}  // namespace tbe::cpu::TBE_CPU_TARGET
