// Keeps some rows of some tables in slots, where the kernels can reach them.
#pragma once

#include <deque>

#include "cache/backing.h"
#include "cache/row_slots.h"
#include "cache/slot_pool.h"

namespace tbe::cache {

struct CacheSpec {
  TablePools tables;
  std::vector<PoolSpec> pools;
  bool evicts_by_frequency = false;
  std::vector<Initializer> initializers;
};

// Backing says what happens when the source fails.
class TBE_EXPORT RowCache final : public RowSlots {
 public:
  // `runtime` lends its threads, and outlives the cache.
  RowCache(CacheSpec spec, std::shared_ptr<RowSource> source, Runtime& runtime);

  std::shared_ptr<Lease> acquire(const Request& request) override;

  // Starts to bring in the rows, and pins them until this batch or one prefetched later is
  // acquired. It gives way when slots are short.
  void prefetch(const Request& request) override;

  void use(const Lease& lease, const std::vector<uint8_t>& written) override;
  std::shared_ptr<Rows> read(int32_t table, const std::vector<int64_t>& ids) override;
  void write(int32_t table, const std::shared_ptr<Rows>& rows) override;
  void erase(int32_t table, const std::vector<int64_t>& ids, Store& source) override;
  void write_back() override;
  void discard_all() override;
  void set_initializers(std::vector<Initializer> initializers) override;
  void wait() override;
  CacheStats stats() override;
  [[nodiscard]] const SlotMap& map() const override { return map_; }
  [[nodiscard]] Usage* usage(int32_t pool) override { return pools_[pool].usage(); }
  void reset(int32_t table, const Slots& slots, const host::Team& team) override;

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
    std::shared_ptr<Rows> changed_rows;  // null if no victim is dirty
  };

  std::shared_ptr<Lease> find(const Request& request);
  void bring_in(const std::shared_ptr<Lease>& lease, const Request& request,
                bool may_drop_prefetches);
  std::vector<Eviction> choose_victims(const Lease& lease, const std::vector<int64_t>& incoming,
                                       bool may_drop_prefetches);
  void replace_rows(const std::shared_ptr<Lease>& lease, std::vector<MissingRows> missing,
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

  SlotMap map_;
  std::vector<SlotPool> pools_;
  Runtime& runtime_;
  std::vector<std::weak_ptr<const Lease>> leases_;
  std::deque<std::shared_ptr<const Lease>> prefetches_;
  std::deque<Load> loads_;
  uint64_t leases_made_ = 0;
  bool may_be_dirty_ = false;  // so that listing many tables does not scan the slots for each
  CacheStats stats_;
  Backing backing_;
};

}  // namespace tbe::cache
