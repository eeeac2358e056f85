// Which slot holds which row. It knows nothing of eviction, or of where other rows lie.
#pragma once

#include "cache/lease.h"
#include "host/id_index.h"
#include "store/rows.h"

namespace tbe::cache {

using Slots = std::vector<int32_t>;
using store::Keys;

constexpr int32_t kNotCached = -1;
constexpr int32_t kNoTable = -1;

// Tables whose rows have one size share a pool of slots.
struct TablePools {
  std::vector<int64_t> rows;   // of each table, or kHashed
  std::vector<int32_t> pools;  // of each table; kNotCached if the kernels read it in place
};

// The distinct ids of one table that a batch needs and no slot holds.
struct MissingRows {
  Lease::Pieces pieces;
  int32_t table;
  int32_t pool;
  std::vector<int64_t> ids;
  std::vector<int32_t*> entries;  // where the index awaits their slots
  Slots slots;                    // once they are placed
};

// The slots of a pool are numbered from 0. One caller at a time.
class TBE_EXPORT SlotMap {
 public:
  SlotMap(TablePools tables, size_t pools);

  [[nodiscard]] int32_t pool_of(int32_t table) const { return table_pools_[table]; }
  [[nodiscard]] int64_t rows_in(int32_t pool) const { return pools_[pool].rows(); }
  [[nodiscard]] Keys keys_in(int32_t pool, const Slots& slots) const;

  // One past the highest slot ever taken. Each below it has a table and an id, or kNoTable.
  [[nodiscard]] int64_t extent(int32_t pool) const {
    return static_cast<int64_t>(pools_[pool].ids.size());
  }
  [[nodiscard]] int32_t table_in(int32_t pool, int64_t slot) const {
    return pools_[pool].tables[slot];
  }
  [[nodiscard]] const int64_t* ids_in(int32_t pool) const { return pools_[pool].ids.data(); }

  [[nodiscard]] const host::IdIndex& index_of(int32_t table) const { return indexes_[table]; }

  // The distinct slots of those ids that have one, ascending.
  [[nodiscard]] Slots find(int32_t table, const std::vector<int64_t>& ids) const;

  // Turns a batch's ids into slots, on the runtime's threads.
  [[nodiscard]] std::shared_ptr<Lease> find(const Request& request, Runtime& runtime);

  // Missing rows come in by two steps, so that the caller can make room between them. The first
  // lists them. Then either `place` gives them slots, in the lease too; or `forget` undoes the
  // listing. Neither of these two can fail.
  [[nodiscard]] std::vector<MissingRows> list_missing(Lease& lease, const Request& request);
  void place(Lease& lease, std::vector<MissingRows>& missing);
  void forget(const std::vector<MissingRows>& missing);

  // For a new id. Returns its slot.
  int32_t insert(int32_t table, int64_t id);

  void erase(int32_t pool, const Slots& slots, const host::Team& team = {});
  void clear();

 private:
  struct Pool {
    std::vector<int32_t> tables;  // these two by slot
    std::vector<int64_t> ids;
    Slots free;

    [[nodiscard]] int64_t rows() const { return static_cast<int64_t>(ids.size() - free.size()); }
    void reserve(int64_t more);

    // The caller gives the slots their tables and ids.
    int32_t take();
    void take(size_t count, Slots& slots);
  };

  Batch batch_;  // its tables are set once
  std::vector<int32_t> table_pools_;
  std::vector<host::IdIndex> indexes_;  // by table
  std::vector<Pool> pools_;
};

// The number of missing rows in each of so many pools.
std::vector<int64_t> count_by_pool(const std::vector<MissingRows>& missing, size_t pools);

}  // namespace tbe::cache
