// A cache of rows from host memory whose index lies on the device, so that no step waits for it.
//
// The slots are one ordinary table. The first are sets of kWays; a row can lie only in its own set.
// The others are the overflow, with a slot for each distinct id of the latest lookup, of which
// those are used whose set had no way to spare. A row is in at most one slot.
#pragma once

#include <vector>

#include "core/batch.h"

namespace tbe {

constexpr int kWays = 32;
constexpr int kMaxCacheColumns = kMaxStates + 2;  // with the weights and prev_iter

// What the index knows of one slot. All zeros is an empty one.
struct alignas(16) Way {
  static constexpr int kRowBits = 33;
  static constexpr uint32_t kOccupied = 0x100;
  static constexpr uint32_t kDirty = 0x200;
  static constexpr uint32_t kUses = 0xff;

  int64_t name;    // the table above kRowBits, and the row below
  uint32_t stamp;  // the clock at its last use; in the overflow, the row's set
  uint32_t marks;
};

// _storage/device_cache.py reads these by position.
struct CacheCounts {
  using Count = unsigned long long;  // the type of CUDA's atomics

  Count clock;  // the lookups and prefetches so far
  Count lookups;
  Count misses;
  Count evictions;
  Count rows_written;
  Count bytes_read;
  Count bytes_written;
  Count overflow_entries;  // the distinct ids of the latest lookup
  Count overflow_rows;     // those of them that lie in the overflow
};

// One quantity of all rows.
struct CacheColumn {
  char* base = nullptr;
  int32_t bytes = 0;  // per row
};

struct CachedTable {
  static constexpr int64_t kNotCached = -1;

  int64_t first_row = kNotCached;  // counting through the cached tables
  CacheColumn columns[kMaxCacheColumns];
  int32_t row_bytes = 0;
  bool is_written = false;  // by the update that follows this lookup
};

// All of it lies in the device's memory.
struct CacheSlots {
  CacheColumn columns[kMaxCacheColumns];  // as wide as those of the widest table
  int64_t* ids;                           // the row in each slot
  Way* ways;
  CacheCounts* counts;
  int64_t sets;
  int64_t overflow;  // slots
};

struct DeviceCache {
  std::vector<CachedTable> tables;  // A batch may list them several times over.
  int64_t rows;                     // of all cached tables
  CacheSlots slots;
  bool evicts_by_frequency = false;
  // The rows of so many lookups and prefetches before this one are pinned, like its own.
  uint32_t pinned_calls = 0;
};

// A batch whose indices are slots, or the rows of a table that is not cached.
struct BatchInSlots {
  int64_t* indices;
  int64_t* offsets;
  // If so and the batch has a fault, the offsets stay bad. The lookup repairs them to the same
  // bags, and an update with `skips_bad_batch` does nothing.
  bool stays_bad;
};

}  // namespace tbe
