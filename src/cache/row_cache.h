// Keeps some rows of some tables in slots, where the kernels can reach them.
#pragma once

#include <deque>

#include "cache/backing.h"
#include "cache/slot_map.h"
#include "cache/slot_pool.h"

namespace tbe::cache {

using store::Store;

// More rows are pinned than a pool has slots. Nothing has changed.
class TBE_EXPORT CacheFull : public std::runtime_error {
 public:
  CacheFull(int32_t pool, int64_t slots_needed)
      : std::runtime_error("the cache is full"), pool(pool), slots_needed(slots_needed) {}

  int32_t pool;
  int64_t slots_needed;
};

struct CacheSpec {
  std::vector<int64_t> table_rows;
  std::vector<int32_t> table_pools;  // kNotCached for a table that the kernels read in place
  std::vector<PoolSpec> pools;
  bool evicts_by_frequency = false;
  std::vector<Initializer> initializers;  // per table, or none if all rows exist
};

// A batch in host memory, as the ops take it. Its values are not trusted.
struct Request {
  IntArray indices;
  IntArray offsets;
  std::vector<int32_t> feature_tables;
  std::vector<int64_t> batch_sizes;
  BoundsMode bounds = BoundsMode::kIgnore;
};

struct CacheStats {
  int64_t lookups = 0;
  int64_t misses = 0;  // rows brought in
  int64_t evictions = 0;
  int64_t rows_read = 0;
  int64_t bytes_read = 0;
  int64_t rows_written = 0;
  int64_t bytes_written = 0;
  int64_t cached_rows = 0;
  int64_t pinned_rows = 0;
};

// One caller at a time. Backing says what happens when the source fails.
class TBE_EXPORT RowCache {
 public:
  // `runtime` lends its threads, and outlives the cache.
  RowCache(CacheSpec spec, std::shared_ptr<RowSource> source, Runtime& runtime);

  // Brings in the batch's rows, and waits for them.
  std::shared_ptr<Lease> acquire(const Request& request);

  // Starts to bring in the rows, and pins them until this batch or one prefetched later is
  // acquired. Only a hint: it gives way when slots are short.
  void prefetch(const Request& request);

  // Counts a use of the rows, and marks those of the `written` tables as changed. `written` has a
  // flag per table, or none.
  void use(const Lease& lease, const std::vector<uint8_t>& written);

  // If not, the rows must be acquired and marked again before they are changed.
  [[nodiscard]] bool is_current(const Lease& lease) const {
    return lease.generation == generation_;
  }

  // The rest leave nothing running, so the caller may then use the source itself.

  // Rows of one cached table, without bringing them in.
  std::shared_ptr<Rows> read(int32_t table, const std::vector<int64_t>& ids);
  void write(int32_t table, const std::vector<int64_t>& ids, const char* packed);
  void erase(int32_t table, const std::vector<int64_t>& ids, Store& source);

  // Sends all changed rows to the source.
  void write_back();

  // Drops all rows with their changes.
  void discard_all();

  // For rows that do not exist yet. The cache must be empty.
  void set_initializers(std::vector<Initializer> initializers);

  void wait();
  CacheStats stats();

 private:
  struct Load {
    std::shared_ptr<const Lease> lease;
    int32_t pool;
    Slots slots;
    std::shared_ptr<const Rows> rows;
    Backing::Done done;
  };

  // The rows that leave one pool to make room for a batch.
  struct Eviction {
    int32_t pool;
    Slots victims;
    std::shared_ptr<const Rows> changed_rows;  // null if no victim is dirty
  };

  std::shared_ptr<Lease> find(const Request& request);
  void admit(const std::shared_ptr<Lease>& lease, bool may_drop_prefetches);
  std::vector<Eviction> choose_victims(const Lease& lease, const std::vector<Keys>& missing,
                                       bool may_drop_prefetches);
  void replace_rows(const std::shared_ptr<Lease>& lease, std::vector<Keys> missing,
                    const std::vector<Eviction>& evictions);
  void pin_leased_rows();
  void pin(const Lease& lease);
  [[nodiscard]] bool has_loading_rows(const Lease& lease) const;
  void finish_load();
  void drop_prefetches(size_t count);
  [[nodiscard]] std::shared_ptr<Rows> save(int32_t pool, const Slots& slots) const;
  void write_back(int32_t pool, const Slots& dirty);
  void evict(int32_t pool, const Slots& slots);
  void discard(int32_t table, const std::vector<int64_t>& ids);
  void cancel_leases();

  Batch batch_;  // its tables are set once
  SlotMap map_;
  std::vector<SlotPool> pools_;
  Runtime& runtime_;
  std::vector<std::weak_ptr<const Lease>> leases_;
  std::deque<std::shared_ptr<const Lease>> prefetches_;
  std::deque<Load> loads_;
  uint64_t leases_made_ = 0;
  uint64_t generation_ = 0;
  bool may_be_dirty_ = false;  // so that listing many tables does not scan the slots for each
  CacheStats stats_;
  Backing backing_;
};

}  // namespace tbe::cache
