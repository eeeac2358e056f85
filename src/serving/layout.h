// Reads the integers that say where served tables lie. docs/ops.md lists them.
#pragma once

#include <string_view>

#include "core/served_table.h"

namespace tbe::serving {

constexpr int64_t kTableColumns = 7;
constexpr int64_t kLayerColumns = 5;

struct Layout {
  std::vector<Table> tables;
  ServedTables served;
};

// An array without rows whose type is the one with that number.
TBE_EXPORT RowArray row_type(int64_t number, int dim);

// Appends a table that has a layer in each buffer, the oldest first. The buffers may be a GPU's.
// Throws unless every layer lies inside its buffer.
TBE_EXPORT void add_table(Layout& layout, const int64_t* columns,
                          const std::vector<std::string_view>& buffers);

}  // namespace tbe::serving
