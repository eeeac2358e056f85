// The table view: where the weights and states of each row lie, whatever holds them.
#pragma once

#include "core/dtype.h"

namespace tbe {

constexpr int kMaxStates = 2;
constexpr int64_t kPaddingIndex = -1;
constexpr int64_t kNoRow = -1;

// Where -1 is not padding, this arbitrary number takes its place. In a hashed table the two share a
// row, which is stored under this key. In any other it is bad, and is reported as -1.
constexpr int64_t kMinusOneKey = -0x3c6ef372fe94f82b;

// The `rows` of a hashed table. Read as unsigned, it is above every index but the padding.
constexpr int64_t kHashed = -1;

// One quantity (the weights, or one state) of all rows of a table.
struct RowArray {
  char* base = nullptr;
  int32_t stride = 0;  // in bytes
  DType dtype = DType::kFloat32;
  uint8_t code_bits = 0;  // set only for the quantised rows of a served table

  template <class T = char>
  [[nodiscard]] TBE_INLINE T* row(int64_t index) const {
    return reinterpret_cast<T*>(base + index * static_cast<uint32_t>(stride));
  }

  // Whether every row starts at a multiple of `bytes`, a power of two.
  [[nodiscard]] TBE_INLINE bool aligned_to(unsigned bytes) const {
    return ((reinterpret_cast<uintptr_t>(base) | static_cast<uintptr_t>(stride)) & (bytes - 1)) ==
           0;
  }
};

struct Table {
  int64_t rows = 0;
  int32_t dim = 0;
  bool trainable = true;
  RowArray weights;
  RowArray states[kMaxStates];
  RowArray prev_iter;  // int64; set under global weight decay only
  RowArray ids;        // int64; set if the rows are a cache's slots

  // What a row is called in the table that it belongs to.
  [[nodiscard]] TBE_INLINE int64_t id_of(int64_t row) const {
    return ids.base == nullptr ? row : *ids.row<int64_t>(row);
  }

  [[nodiscard]] TBE_INLINE bool contains(int64_t index) const {
    return static_cast<uint64_t>(index) < static_cast<uint64_t>(rows);
  }

  [[nodiscard]] TBE_INLINE bool is_bad(int64_t index) const {
    return !contains(index) && index != kPaddingIndex;
  }

  [[nodiscard]] TBE_INLINE bool has_row_for(int64_t index) const {
    return index != kPaddingIndex && rows != 0;
  }

  // For an index that has a row.
  [[nodiscard]] TBE_INLINE int64_t repaired(int64_t index) const {
    return contains(index) ? index : 0;
  }

  // The row that `index` reads and trains, or kNoRow.
  [[nodiscard]] TBE_INLINE int64_t row_of(int64_t index) const {
    if (contains(index)) return index;
    return has_row_for(index) ? repaired(index) : kNoRow;
  }
};

}  // namespace tbe
