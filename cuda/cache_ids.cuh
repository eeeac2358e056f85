// The first step of the cache: the distinct rows of a batch, set by set.
#pragma once

#include "device_batch.cuh"

namespace tbe::cuda {

constexpr int32_t kNoSlot = -1;

// The rows are in the order of their sets, and within a set in that of their names.
struct DistinctRows {
  struct Counts {
    uint32_t rows = 0;
    uint32_t sets = 0;
  };

  Counts* counts;
  int64_t* names;  // these three by row
  uint32_t* sets;
  int32_t* slots;       // kNoSlot at first
  int32_t* set_starts;  // the first row of each set that has any, and then the number of rows
  int64_t most_rows;
  int64_t most_sets;
};

class CacheIds {
 public:
  // `indices` gets the batch's slots in the end. Without it, they are not wanted.
  CacheIds(const DeviceCache& cache, const Batch& batch, int64_t* indices, Scratch& scratch);

  [[nodiscard]] const DeviceBatch& batch() const { return batch_; }
  [[nodiscard]] const CachedTable* tables() const { return placement_.tables; }
  [[nodiscard]] const DistinctRows& rows() const { return rows_; }

  // Only this reads the caller's ids. It counts their faults, if there is a tally.
  void read(const Stream& stream, const Scratch& scratch, FaultTally* tally) const;

  // Fills rows(), and advances the clock. A lookup also counts its ids, and claims the overflow.
  void list_rows(const Stream& stream, bool is_lookup);

  // Gives each id the slot of its row.
  void write_batch(const Stream& stream, const BatchInSlots& result, const FaultTally* tally) const;

  // Finds a row's set. Every kWays * sets consecutive rows fill all ways exactly, so a cache as
  // large as its tables never evicts.
  struct Placement {
    const CachedTable* tables;
    int32_t table_count;
    uint32_t sets;
    int tag_bits;
  };

  // The ids of cached tables, sorted. The others come last.
  struct Sorted {
    const uint64_t* keys;
    const uint32_t* positions;
    const uint64_t* ranks;  // the rows so far in the low half, and the sets so far in the high one
    int64_t size;
    int tag_bits;
  };

 private:
  DeviceBatch batch_;
  CacheCounts* counts_;
  Placement placement_;
  int key_bits_;
  DistinctRows rows_;
  Sorted sorted_;
  int64_t* indices_;
  void* keys_[2] = {};
  uint32_t* positions_[2] = {};
  char* storage_ = nullptr;
  size_t storage_bytes_ = 0;
};

}  // namespace tbe::cuda
