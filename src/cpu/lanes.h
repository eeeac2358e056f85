// A row walked in SIMD vectors: the CPU's Lanes, as core/row.h describes them.
#pragma once

#include "core/rounding.h"
#include "cpu/simd.h"

namespace tbe::cpu::TBE_CPU_TARGET {

// kLanes columns of a row or, if kTail, the fewer that are left at its end.
template <bool kTail>
struct Slice {
  int column;
  int count;
  float* summed_gradient;

  template <class T>
  [[nodiscard]] TBE_INLINE Floats load(const T* row) const {
    return kTail ? load_first(row + column, count) : TBE_CPU_TARGET::load(row + column);
  }

  template <class T>
  [[nodiscard]] TBE_INLINE Floats read(int /*quantity*/, const T* row) const {
    return load(row);
  }

  template <class T>
  TBE_INLINE void store(T* row, Floats value) const {
    kTail ? store_first(row + column, value, count) : TBE_CPU_TARGET::store(row + column, value);
  }

  [[nodiscard]] TBE_INLINE Floats gradient() const { return load(summed_gradient); }
  TBE_INLINE void set_gradient(Floats value) const { store(summed_gradient, value); }

  [[nodiscard]] TBE_INLINE Floats mask(Floats value) const {
    if constexpr (kTail) return first_lanes(count) ? value : Floats{};
    return value;
  }

  template <class T>
  [[nodiscard]] TBE_INLINE Floats round_at_random(Floats value, const Noise& noise, T type) const {
    return tbe::round_at_random(value, noise.at(lane_numbers() + static_cast<uint32_t>(column)),
                                type);
  }
};

#if defined(__AVX2__)
constexpr int kMostUnrolledDim = TBE_CPU_UNROLLED_DIM;
#else
constexpr int kMostUnrolledDim = 0;  // only AVX2 and AVX-512 are tuned
#endif

// For rows of exactly kVectors vectors, whose loops are unrolled, or with 0 for any dim.
template <int kVectors>
struct LanesOf {
  using Vector = Floats;

  int dim;
  float* summed_gradient = nullptr;

  template <class Body>
  TBE_INLINE void for_each_slice(Body&& body) const {
    if constexpr (kVectors > 0) {
      TBE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        body(Slice<false>{vector * kLanes, kLanes, summed_gradient});
      }
    } else {
      const int whole = dim & ~(kLanes - 1);
      for (int column = 0; column < whole; column += kLanes) {
        body(Slice<false>{column, kLanes, summed_gradient});
      }
      if (whole < dim) body(Slice<true>{whole, dim - whole, summed_gradient});
    }
  }

  template <class T>
  static TBE_INLINE float read(int /*quantity*/, const T* value) {
    return to_float(*value);
  }

  static TBE_INLINE float total(Floats value) { return sum_lanes(value); }

  template <class Body>
  static TBE_INLINE void once(Body&& body) {
    body();
  }
};

using Lanes = LanesOf<0>;

// Calls `body` with the kVectors of the LanesOf for that dim. Each count multiplies the time to
// compile, so they are only the powers of two, up to a dim of kMostUnrolledDim.
template <int kVectors = 1, class Body>
TBE_INLINE void with_vector_count(int dim, Body&& body) {
  if constexpr (kVectors * kLanes > kMostUnrolledDim) {
    body(std::integral_constant<int, 0>{});
  } else if (dim == kVectors * kLanes) {
    body(std::integral_constant<int, kVectors>{});
  } else {
    with_vector_count<2 * kVectors>(dim, body);
  }
}

template <class To, class From>
TBE_INLINE void convert_row(To* target, const From* source, int dim) {
  Lanes{dim}.for_each_slice([&](const auto& slice)
                                TBE_LAMBDA { slice.store(target, slice.load(source)); });
}

}  // namespace tbe::cpu::TBE_CPU_TARGET
