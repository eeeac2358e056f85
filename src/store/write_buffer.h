// Changes on their way to disk, in a hash table. Unlike in RocksDB's own write buffer, a skip list,
// finding or adding a row costs about one cache miss, and a row that changes again takes no room.
#pragma once

#include <memory>
#include <vector>

#include "store/row_key.h"

namespace tbe::store {

struct Change {
  RowKey key;
  char* row = nullptr;  // null if the row is erased
  size_t row_bytes = 0;
};

// Several threads may use the const methods at once.
class WriteBuffer {
 public:
  void put(const RowKey& key, const char* row, size_t row_bytes);
  void erase(const RowKey& key);

  // Null if the key has not changed.
  [[nodiscard]] const Change* find(const RowKey& key) const;
  void prefetch(const RowKey& key) const;

  // One for each key, in no order.
  [[nodiscard]] const std::vector<Change>& changes() const { return changes_; }

  // The memory that it takes, on average.
  [[nodiscard]] size_t bytes() const { return row_bytes_ + changes_.size() * kBytesPerChange; }

 private:
  static constexpr size_t kBytesPerChange = 72;  // in both vectors, with their spare room

  struct Slot {
    uint32_t hash = 0;    // the low bits of the key's
    uint32_t number = 0;  // of the change, from 1; 0 if the slot is free
  };

  // The key's slot, or the free one that it would get.
  [[nodiscard]] size_t slot_of(const RowKey& key) const;
  Change& change_of(const RowKey& key);
  void grow();
  char* allocate(size_t bytes);

  std::vector<Slot> slots_ = std::vector<Slot>(2);  // a power of two; at most half are used
  std::vector<Change> changes_;
  std::vector<std::unique_ptr<char[]>> blocks_;  // of rows
  char* free_ = nullptr;                         // in the last block
  size_t free_bytes_ = 0;
  size_t row_bytes_ = 0;
};

}  // namespace tbe::store
