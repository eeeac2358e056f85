#include "cache/memory_store.h"

#include <algorithm>
#include <utility>

#include "core/errors.h"

namespace tbe::cache {
namespace {

using host::IdIndex;
using store::Rows;

constexpr int64_t kSlotsSeenPerAddedRow = 8;
constexpr size_t kAhead = 16;

}  // namespace

MemoryStore::MemoryStore(TablePools tables, std::vector<MemoryPoolSpec> pools)
    : tables_(std::move(tables)), specs_(std::move(pools)), map_(tables_, specs_.size()) {
  for (const MemoryPoolSpec& spec : specs_) {
    Pool& pool = pools_.emplace_back();
    const auto reserve = [&](size_t bytes) {
      const size_t slots = greater<int64_t>(spec.limit, 1);
      return pool.arrays.emplace_back(std::make_shared<host::ReservedMemory>(slots * bytes))
          ->data();
    };
    pool.columns = spec.columns;
    for (Column& column : pool.columns.columns) column.base = reserve(column.bytes);
    pool.ids = reinterpret_cast<int64_t*>(reserve(sizeof(int64_t)));
    pool.usage = reinterpret_cast<Usage*>(reserve(sizeof(Usage)));
  }
}

void MemoryStore::make_room(int32_t pool, int64_t rows) {
  const size_t slots = map_.rows_in(pool) + rows;
  for (const Array& array : pools_[pool].arrays) {
    array->grow_to(array->size() / specs_[pool].limit * slots);
  }
  pools_[pool].added += rows;
}

std::vector<uint8_t> MemoryStore::read(Rows& rows) {
  const Keys& keys = rows.keys();
  std::vector<uint8_t> found(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    const size_t later = lesser(i + kAhead, rows.size() - 1);
    map_.index_of(keys.tables[later]).prefetch(keys.ids[later]);
    const int32_t pool = map_.pool_of(keys.tables[i]);
    const int32_t slot = map_.index_of(keys.tables[i]).find(keys.ids[i]);
    if (slot == IdIndex::kNone || usage(pool)[slot].stamp <= kNoRowStamp) continue;
    std::fill_n(rows.row(i), rows.row_bytes(), 0);
    columns(pool).pack(slot, rows.row(i));
    if (specs_[pool].has_usage) set_usage(rows, i, usage(pool)[slot]);
    found[i] = 1;
  }
  return found;
}

void MemoryStore::write(const Rows& rows) {
  const Keys& keys = rows.keys();
  for (size_t i = 0; i < rows.size(); ++i) {
    const size_t later = lesser(i + kAhead, rows.size() - 1);
    map_.index_of(keys.tables[later]).prefetch(keys.ids[later]);
    const int32_t pool = map_.pool_of(keys.tables[i]);
    int32_t slot = map_.index_of(keys.tables[i]).find(keys.ids[i]);
    if (slot == IdIndex::kNone) {
      if (map_.rows_in(pool) == specs_[pool].limit) {
        throw store::StoreError(concatenate("the tables of one dim can have at most ",
                                            specs_[pool].limit, " rows in this machine's memory"));
      }
      make_room(pool, 1);
      slot = map_.insert(keys.tables[i], keys.ids[i]);
      ids(pool)[slot] = keys.ids[i];
    }
    columns(pool).unpack(rows.row(i), slot);
    usage(pool)[slot] = specs_[pool].has_usage ? usage_of(rows, i) : Usage{0, kHasRowStamp};
  }
  reclaim();
}

void MemoryStore::erase(const Keys& keys) {
  Slots slots(1);
  for (size_t i = 0; i < keys.size(); ++i) {
    slots[0] = map_.index_of(keys.tables[i]).find(keys.ids[i]);
    if (slots[0] != IdIndex::kNone) map_.erase(map_.pool_of(keys.tables[i]), slots);
  }
}

// A row keeps its slot until it is erased, so slots can serve as cursors. The table's own are
// collected at the start, since its pool may hold many other tables.
std::vector<int64_t> MemoryStore::list(int32_t table, uint64_t& cursor, size_t limit) {
  if (cursor == 0 || listings_.count(table) == 0) {
    Slots slots;
    slots.reserve(map_.index_of(table).size());
    map_.index_of(table).for_each([&](int64_t /*id*/, int32_t slot) { slots.push_back(slot); });
    std::sort(slots.begin(), slots.end());
    listings_[table] = std::move(slots);
  }
  const Slots& slots = listings_[table];
  const int32_t pool = map_.pool_of(table);
  const int64_t horizon = horizon_of(table);
  std::vector<int64_t> found;
  auto slot = std::lower_bound(slots.begin(), slots.end(), static_cast<int64_t>(cursor));
  for (; slot != slots.end() && found.size() < limit; cursor = *slot++ + 1) {
    const bool has_row = map_.table_in(pool, *slot) == table && usage(pool)[*slot].stamp > horizon;
    if (has_row) found.push_back(ids(pool)[*slot]);
  }
  if (found.empty()) listings_.erase(table);
  return found;
}

int64_t MemoryStore::horizon_of(int32_t table) const {
  return greater(horizons_->of(table), kNoRowStamp);
}

void MemoryStore::reclaim(const host::Team& team) {
  for (int32_t pool = 0; pool < static_cast<int32_t>(pools_.size()); ++pool) {
    const int64_t added = std::exchange(pools_[pool].added, 0);
    if (added > 0 && specs_[pool].has_usage) reclaim(pool, added, team);
  }
}

void MemoryStore::reclaim(int32_t pool, int64_t added, const host::Team& team) {
  std::vector<int64_t> horizons(tables_.pools.size());
  int64_t highest = kNoRowStamp;
  for (int32_t table = 0; table < static_cast<int32_t>(horizons.size()); ++table) {
    if (map_.pool_of(table) == pool)
      highest = greater(highest, horizons[table] = horizon_of(table));
  }
  // Without a horizon, the only slots that hold nothing are counters whose ids have got rows.
  if (highest == kNoRowStamp && !columns(pool).columns.empty()) return;

  const Usage* usages = usage(pool);
  const int64_t extent = map_.extent(pool);
  // It stops early once there are free slots for two more such steps, which spreads the work
  // evenly.
  const int64_t wanted = 2 * added - (extent - map_.rows_in(pool));
  int64_t slots_to_see = lesser(kSlotsSeenPerAddedRow * added, extent);
  int64_t slot = pools_[pool].hand;
  Slots gone;
  for (; slots_to_see > 0 && static_cast<int64_t>(gone.size()) < wanted;
       --slots_to_see, slot = slot + 1 < extent ? slot + 1 : 0) {
    if (usages[slot].stamp > highest) continue;
    const int32_t table = map_.table_in(pool, slot);
    if (table != kNoTable && usages[slot].stamp <= horizons[table]) {
      gone.push_back(static_cast<int32_t>(slot));
    }
  }
  pools_[pool].hand = slot;
  map_.erase(pool, gone, team);
}

std::unique_ptr<store::Store> MemoryStore::make_draft() {
  return std::make_unique<MemoryStore>(tables_, specs_);
}

void MemoryStore::swap_rows(Store& draft) {
  auto& other = dynamic_cast<MemoryStore&>(draft);
  std::swap(map_, other.map_);
  std::swap(pools_, other.pools_);
  std::swap(listings_, other.listings_);
  std::swap(horizons_, other.horizons_);
}

void MemoryStore::close() {
  map_.clear();
  pools_.clear();
  listings_.clear();
}

}  // namespace tbe::cache
