// Where a served table has the row of an id. docs/formats.md describes the index.
//
// A table is a stack of layers: the rows that were exported, and above them those of changes. No
// layer ever changes, so a lookup sees one version of the table, whatever other threads do.
#pragma once

#include <vector>

#include "core/quantised_row.h"
#include "core/rounding.h"

namespace tbe {

constexpr int64_t kMaxIndexedIds = (int64_t{1} << 31) - 1;

// A hash table from ids to their positions, probed linearly and at most half full. The low bits of
// an entry are the position plus one, and its other bits are those of the id's hash.
struct RowIndex {
  uint64_t size = 0;
  uint32_t position_mask = 0;

  RowIndex() = default;
  explicit RowIndex(int64_t ids) : size(2 * ids + 1), position_mask((1ULL << bit_width(ids)) - 1) {}

  static TBE_INLINE uint64_t hash(int64_t id) { return mix(0, id); }

  [[nodiscard]] TBE_INLINE uint64_t home(uint64_t hash) const { return (hash >> 32) * size >> 32; }
  [[nodiscard]] TBE_INLINE uint64_t next(uint64_t at) const { return at + 1 == size ? 0 : at + 1; }

  [[nodiscard]] TBE_INLINE uint32_t entry(uint64_t hash, int64_t position) const {
    return (static_cast<uint32_t>(hash) & ~position_mask) | static_cast<uint32_t>(position + 1);
  }

  // The position in an entry that has this hash's bits. For any other it is beyond all ids.
  [[nodiscard]] TBE_INLINE int64_t position(uint64_t hash, uint32_t entry) const {
    return (entry ^ (static_cast<uint32_t>(hash) & ~position_mask)) - 1U;
  }
};

struct RowLayer {
  const char* rows = nullptr;
  int64_t row_count = 0;
  const int64_t* ids = nullptr;  // of the rows, and then those that are deleted; null: 0, 1, ...
  int64_t id_count = 0;
  const uint32_t* entries = nullptr;
  RowIndex index;

  // The id's position, or kNoRow. It calls read(address) before it reads a value. Whatever the
  // entries hold, it ends, and stays inside the layer.
  template <class Read>
  [[nodiscard]] TBE_INLINE int64_t find(int64_t id, Read&& read) const {
    if (ids == nullptr) return 0 <= id && id < row_count ? id : kNoRow;
    const uint64_t hash = RowIndex::hash(id);
    for (uint64_t at = index.home(hash), left = index.size; left > 0; at = index.next(at), --left) {
      read(entries + at);
      if (entries[at] == 0) break;
      const int64_t position = index.position(hash, entries[at]);
      if (position >= id_count) continue;
      read(ids + position);
      if (ids[position] == id) return position;
    }
    return kNoRow;
  }

  // Null for a deleted id, and for kNoRow.
  [[nodiscard]] TBE_INLINE const char* row(int64_t position, int stride) const {
    const bool has_row = static_cast<uint64_t>(position) < static_cast<uint64_t>(row_count);
    return has_row ? rows + position * stride : nullptr;
  }
};

// What a stored table reads where it has no row. The CPU's draw_weights has the same formula.
struct FirstRows {
  bool exist = false;  // a hashed table reads zeros instead
  DType dtype = DType::kFloat32;
  float lower = 0;
  float width = 0;
  uint64_t key = 0;

  TBE_INLINE void draw(int64_t id, const Table& table, void* row) const {
    const uint64_t row_key = mix(key, id);
    const auto value_at = [&](int column) TBE_LAMBDA {
      const auto units = static_cast<int32_t>(mix(row_key, column) >> 40);
      const auto value = static_cast<float>(lower + width * 0x1p-24 * units);
      return with_type(
          dtype, [&](auto type) TBE_LAMBDA { return to_float(from_float<decltype(type)>(value)); });
    };
    pack_row(value_at, table.dim, table.weights, row);
  }
};

struct ServedTable {
  int32_t first_layer;  // its newest
  int32_t end_layer;
  FirstRows first_rows;
};

namespace serving {
class BlockChecker;
}

// What a batch of served tables has beside its `tables`, which give their shapes and row types.
struct ServedTables {
  std::vector<ServedTable> tables;
  std::vector<RowLayer> layers;
  serving::BlockChecker* checker = nullptr;  // for a mapped file that has not been checked whole
};

}  // namespace tbe
