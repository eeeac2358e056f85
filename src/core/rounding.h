// Stochastic rounding, with random bits that depend on seed, step and element alone.
#pragma once

#include "core/dtype.h"

namespace tbe {

constexpr uint64_t kMixIncrement = 0x9e3779b97f4a7c15ULL;
constexpr uint64_t kMixFirstFactor = 0xbf58476d1ce4e5b9ULL;
constexpr uint64_t kMixSecondFactor = 0x94d049bb133111ebULL;

// Folds `value` into `key`, with the finaliser of SplitMix64.
TBE_INLINE uint64_t mix(uint64_t key, uint64_t value) {
  uint64_t bits = key + (value + 1) * kMixIncrement;
  bits = (bits ^ (bits >> 30)) * kMixFirstFactor;
  bits = (bits ^ (bits >> 27)) * kMixSecondFactor;
  return bits ^ (bits >> 31);
}

// The random bits of one row: a random line through the columns, scrambled. Each step is a
// bijection, so the bits of every column are exactly uniform.
class Noise {
 public:
  TBE_INLINE explicit Noise(uint64_t key)
      : offset_(static_cast<uint32_t>(key)), multiplier_(static_cast<uint32_t>(key >> 32)) {}

  template <class Bits>
  [[nodiscard]] TBE_INLINE Bits at(Bits column) const {
    const Bits line = column * multiplier_ + offset_;
    return (line ^ (line >> 15)) * 0x2c1b3c6dU;
  }

 private:
  uint32_t offset_;
  uint32_t multiplier_;
};

// `quantity` is 0 for the weights, and the states follow.
TBE_INLINE Noise row_noise(uint64_t step_key, int32_t table, int quantity, int64_t id) {
  constexpr int kQuantityBits = 8;
  const uint64_t array = (static_cast<uint64_t>(table) << kQuantityBits) + quantity;
  return Noise(mix(mix(step_key, array), id));
}

template <int kDroppedBits, class V>
TBE_INLINE V drop_bits_at_random(V value, BitsOf<V> noise) {
  const auto bits = bit_cast<BitsOf<V>>(value);
  const auto rounded = (bits + (noise >> (32 - kDroppedBits))) & (~0U << kDroppedBits);
  return bit_cast<V>((bits & kMagnitudeMask) < kInfinityBits ? rounded : bits);
}

// Returns one of the two neighbours of `value` in the given type, so that the mean is `value`.
template <class V>
TBE_INLINE V round_at_random(V value, BitsOf<V> noise, BFloat16 /*to*/) {
  return drop_bits_at_random<16>(value, noise);
}

template <class V>
TBE_INLINE V round_at_random(V value, BitsOf<V> noise, Float16 /*to*/) {
  using Bits = BitsOf<V>;
  const auto bits = bit_cast<Bits>(value);
  const auto magnitude = bit_cast<V>(bits & kMagnitudeMask);
  // Subnormals are spaced like the smallest normals, so they are rounded among those.
  const V lift = magnitude < kSmallestNormalFloat16 ? V{} + kSmallestNormalFloat16 : V{};
  const V rounded = drop_bits_at_random<13>(magnitude + lift, noise) - lift;
  return bit_cast<V>(bit_cast<Bits>(rounded) | (bits & ~kMagnitudeMask));
}

}  // namespace tbe
