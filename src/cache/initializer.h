#pragma once

#include <string>

#include "core/rounding.h"

namespace tbe::cache {

// The value of a table's rows before their first update. Stores rely on it to stay as it is:
// docs/formats.md has the formula.
struct Initializer {
  uint64_t key;  // from the seed and the table
  int32_t dim;
  DType dtype;
  float lower;
  float upper;
  std::string blank;  // a packed row with the states' initial values

  void fill(int64_t id, char* row) const {
    blank.copy(row, blank.size());
    const uint64_t row_key = mix(key, id);
    const float width = upper - lower;
    with_type(dtype, [&](auto type) {
      for (int32_t column = 0; column < dim; ++column) {
        // The product is exact in a double, so a fused multiply-add gives the same bits.
        const double unit = static_cast<double>(mix(row_key, column) >> 40) * 0x1p-24;
        const auto value = from_float<decltype(type)>(static_cast<float>(lower + width * unit));
        std::memcpy(row + column * sizeof value, &value, sizeof value);
      }
    });
  }
};

}  // namespace tbe::cache
