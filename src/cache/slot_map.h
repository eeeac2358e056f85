// Which slot holds which row. It knows nothing of eviction, or of where other rows lie.
#pragma once

#include "cache/lease.h"
#include "host/id_index.h"
#include "store/rows.h"

namespace tbe::cache {

using Slots = std::vector<int32_t>;
using store::Keys;

constexpr int32_t kNotCached = -1;

// Tables whose rows have one size share a pool of slots, numbered from 0. One caller at a time.
class TBE_EXPORT SlotMap {
 public:
  // `table_pools` has kNotCached for a table whose rows are used in place. `limits` has the number
  // of slots in each pool; the caller sees to it that no more are needed.
  SlotMap(std::vector<int32_t> table_pools, const std::vector<int64_t>& limits);

  [[nodiscard]] int32_t pool_of(int32_t table) const { return table_pools_[table]; }
  [[nodiscard]] int64_t rows_in(int32_t pool) const { return pools_[pool].rows(); }
  [[nodiscard]] Keys keys_in(int32_t pool, const Slots& slots) const;

  // The distinct slots of those ids that have one, ascending.
  [[nodiscard]] Slots find(int32_t table, const std::vector<int64_t>& ids) const;

  // Turns a batch's ids into slots, on the runtime's threads. A missing id becomes Lease::flip(id).
  [[nodiscard]] std::shared_ptr<Lease> find(const Batch& batch, BoundsMode bounds,
                                            Runtime& runtime) const;

  // Missing rows come in by two steps, so that the caller can make room between them. The first
  // lists the distinct ones by pool. Then either `place` gives them slots, in the lease too, and
  // returns those; or `forget` undoes the listing, also one that has failed.
  void list_missing(Lease& lease, std::vector<Keys>& missing);
  std::vector<Slots> place(Lease& lease, const std::vector<Keys>& missing);
  void forget(const std::vector<Keys>& missing);

  void erase(int32_t pool, const Slots& slots);
  void clear();

 private:
  struct Pool {
    std::vector<int32_t> tables;  // these two by slot, up to the highest ever taken
    std::vector<int64_t> ids;
    Slots free;

    [[nodiscard]] int64_t rows() const { return static_cast<int64_t>(ids.size() - free.size()); }
    int32_t take(int32_t table, int64_t id);
  };

  std::vector<int32_t> table_pools_;
  std::vector<host::IdIndex> indexes_;  // by table
  std::vector<Pool> pools_;
};

}  // namespace tbe::cache
