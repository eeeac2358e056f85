// Rows on their way between a cache's slots and the host, where each row is packed.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/portability.h"

namespace tbe {

// An array that holds one part of every row, such as the weights. Sizes and offsets are even.
struct Column {
  char* base;
  size_t bytes;   // per row
  size_t offset;  // in a packed row
};

struct Columns {
  std::vector<Column> columns;

  // These two are for arrays in host memory. The padding between the parts stays as it is.
  void pack(int64_t index, char* row) const {
    for (const Column& c : columns) std::memcpy(row + c.offset, c.base + index * c.bytes, c.bytes);
  }

  void unpack(const char* row, int64_t index) const {
    for (const Column& c : columns) std::memcpy(c.base + index * c.bytes, row + c.offset, c.bytes);
  }
};

// The columns lie in the back end's memory, and all else on the host.
struct SlotCopy {
  enum class Direction : uint8_t { kIntoSlots, kOutOfSlots };

  // Unless it is null, the rows that are to be filled are not, until this has been called. It waits
  // for the device, and any thread may call it.
  using Finish = std::function<void()>;

  Direction direction;
  const Columns& columns;
  const std::vector<int32_t>& slots;
  char* rows;  // a packed row for each of `slots`; only the columns' bytes are filled
  size_t row_bytes;
};

}  // namespace tbe
