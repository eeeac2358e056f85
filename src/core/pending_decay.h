// Stores rows as a lookup would read them: with the global weight decay that they are owed.
#pragma once

#include "core/global_decay.h"
#include "core/rounding.h"
#include "core/table.h"

namespace tbe {

// All pointers are into the back end's memory.
struct PendingDecay {
  Table table;  // its weights and prev_iter; with `ids`, these are only some rows of a table
  int32_t table_index;
  GlobalDecayOptions options;
  Clock clock;
  const int64_t* seed;  // null rounds to the nearest, which can lose a small decay in 16 bits

  // Multiplies every `stride`-th weight of a row, from `first_column` on.
  TBE_INLINE void scale(int64_t row, float factor, int first_column, int stride) const {
    // The next update has the same step, so this takes a quantity's number that no update uses.
    constexpr int kQuantity = 255;
    const Noise noise = row_noise(seed == nullptr ? 0 : mix(*seed, clock.step()), table_index,
                                  kQuantity, table.id_of(row));
    with_type(table.weights.dtype, [&](auto type) TBE_LAMBDA {
      auto* weights = table.weights.row<decltype(type)>(row);
      for (int column = first_column; column < table.dim; column += stride) {
        float value = factor * to_float(weights[column]);
        if constexpr (sizeof(type) < sizeof(float)) {
          if (seed != nullptr) value = round_at_random(value, noise.at<uint32_t>(column), type);
        }
        weights[column] = from_float<decltype(type)>(value);
      }
    });
  }
};

}  // namespace tbe
