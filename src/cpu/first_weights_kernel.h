// Draws the weights of a stored table's new row. Stores rely on these bits: docs/formats.md has the
// formula.
#pragma once

#include "core/rounding.h"
#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace tbe::cpu::TBE_CPU_TARGET {

inline void draw_weights(const FirstWeights& row, void* weights) {
  using Longs = uint64_t __attribute__((vector_size(8 * kLanes)));
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  const double lower = row.lower;
  const double scale = row.width * 0x1p-24;
  const int dim = row.dim;
  Longs states = row.key + (__builtin_convertvector(lane_numbers(), Longs) + 1) * kMixIncrement;
  with_type(row.dtype, [&](auto type) TBE_LAMBDA {
    auto* target = static_cast<decltype(type)*>(weights);
    for (int column = 0; column < dim; column += kLanes, states += kLanes * kMixIncrement) {
      // This is mix(), less its last shift, which does not reach the 24 bits that are used.
      Longs bits = (states ^ (states >> 30)) * kMixFirstFactor;
      bits = (bits ^ (bits >> 27)) * kMixSecondFactor;
      const Ints units = __builtin_convertvector(bits >> 40, Ints);
      // The product is exact in a double, so a fused multiply-add gives the same bits.
      const Floats values =
          __builtin_convertvector(lower + scale * __builtin_convertvector(units, Doubles), Floats);
      if (column + kLanes <= dim) {
        store(target + column, values);
      } else {
        store_first(target + column, values, dim - column);
      }
    }
  });
}

}  // namespace tbe::cpu::TBE_CPU_TARGET
