#pragma once

#include <string>

#include "core/rounding.h"
#include "cpu/backend.h"
#include "cpu/kernels.h"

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
    fill_weights(id, row);
  }

  void fill_weights(int64_t id, char* weights) const {
    cpu::isa_in_use().kernels->draw_weights({mix(key, id), dim, dtype, lower, upper - lower},
                                            weights);
  }
};

}  // namespace tbe::cache
