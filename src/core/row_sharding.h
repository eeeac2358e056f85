// Which of a table's row-wise shards holds an id.
#pragma once

#include "core/rounding.h"
#include "core/table.h"

namespace tbe {

struct RowSharding {
  int32_t shards;
  bool is_hashed;  // otherwise each shard has an equal block of consecutive rows

  // Each shard has a range of these values, and no two ids have the same. Sharded directories
  // depend on this formula: docs/formats.md states it.
  static TBE_INLINE uint64_t hash(int64_t id) {
    auto bits = static_cast<uint64_t>(id);
    bits = (bits ^ (bits >> 30)) * kMixFirstFactor;
    return (bits ^ (bits >> 27)) * kMixSecondFactor;
  }

  // `row` is a row of the table, or kNoRow, which goes to the first shard.
  [[nodiscard]] TBE_INLINE int32_t shard_of(const Table& table, int64_t row) const {
    if (row == kNoRow) return 0;
    if (!is_hashed) return static_cast<int32_t>(row / rows_per_block(table));
    return static_cast<int32_t>(((hash(row) >> 32) * shards) >> 32);
  }

  // What its shard calls that row.
  [[nodiscard]] TBE_INLINE int64_t local_id(const Table& table, int64_t row, int64_t shard) const {
    return is_hashed ? row : row - shard * rows_per_block(table);
  }

 private:
  [[nodiscard]] TBE_INLINE int64_t rows_per_block(const Table& table) const {
    return (table.rows - 1) / shards + 1;
  }
};

}  // namespace tbe
