// Invariants between calls:
// - An id is in the slot map exactly if a slot holds it, or is loading it.
// - A row that is not in a dirty slot is in the source, is on its way there, or has never changed.
// - No slot of a live, uncancelled lease is given to another row. A load keeps its lease alive.
#include "cache/row_cache.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace tbe::cache {
namespace {

// A program that prefetches batches and never looks them up must not pin the whole cache.
constexpr size_t kMaxPrefetches = 8;

constexpr size_t kWriteBackBytes = size_t{16} << 20;

Slots dirty_among(const SlotPool& pool, const Slots& slots) {
  Slots dirty;
  std::copy_if(slots.begin(), slots.end(), std::back_inserter(dirty),
               [&](int32_t slot) { return pool.is_dirty(slot); });
  return dirty;
}

}  // namespace

RowCache::RowCache(CacheSpec spec, std::shared_ptr<RowSource> source, Runtime& runtime)
    : RowSlots(std::move(spec.initializers)),
      map_(std::move(spec.tables), spec.pools.size()),
      runtime_(runtime),
      backing_(std::move(source), initializers_) {
  pools_.reserve(spec.pools.size());
  for (PoolSpec& pool : spec.pools) {
    pools_.emplace_back(std::move(pool), spec.evicts_by_frequency ? SlotPool::kMaxUses : 1);
  }
}

std::shared_ptr<Lease> RowCache::find(const Request& request) {
  backing_.check();
  auto lease = map_.find(request, runtime_);
  lease->number = ++leases_made_;
  lease->generation = generation_;
  return lease;
}

std::shared_ptr<Lease> RowCache::acquire(const Request& request) {
  auto lease = find(request);
  bring_in(lease, request, true);
  const auto same = std::find_if(prefetches_.begin(), prefetches_.end(), [&](const auto& other) {
    return other->fingerprint == lease->fingerprint;
  });
  if (same != prefetches_.end()) drop_prefetches(same - prefetches_.begin() + 1);
  while (!loads_.empty() && has_loading_rows(*lease)) finish_load();
  stats_.lookups += lease->lookups;
  return lease;
}

void RowCache::prefetch(const Request& request) {
  if (prefetches_.size() == kMaxPrefetches) drop_prefetches(1);
  const auto lease = find(request);
  try {
    bring_in(lease, request, false);
  } catch (const CacheFull&) {
    return;  // the lookup will bring in what it needs
  }
  prefetches_.push_back(lease);
}

void RowCache::bring_in(const std::shared_ptr<Lease>& lease, const Request& request,
                        bool may_drop_prefetches) {
  const auto is_gone = [](const auto& other) { return other.expired(); };
  leases_.erase(std::remove_if(leases_.begin(), leases_.end(), is_gone), leases_.end());
  if (lease->misses > 0) {
    std::vector<MissingRows> missing = map_.list_missing(*lease, request);
    std::vector<Eviction> evictions;
    try {
      evictions =
          choose_victims(*lease, count_by_pool(missing, pools_.size()), may_drop_prefetches);
    } catch (...) {
      map_.forget(missing);
      throw;
    }
    replace_rows(lease, std::move(missing), evictions);
  }
  leases_.push_back(lease);
}

std::vector<RowCache::Eviction> RowCache::choose_victims(const Lease& lease,
                                                         const std::vector<int64_t>& incoming,
                                                         bool may_drop_prefetches) {
  const auto excess = [&](int32_t pool) {
    return map_.rows_in(pool) + incoming[pool] - pools_[pool].spec().capacity;
  };
  std::vector<int32_t> crowded;
  for (int32_t pool = 0; pool < static_cast<int32_t>(pools_.size()); ++pool) {
    if (incoming[pool] > 0 && excess(pool) > 0) crowded.push_back(pool);
  }
  if (crowded.empty()) return {};

  const auto needed = [&](int32_t pool) { return pools_[pool].pinned() + incoming[pool]; };
  const auto find_full_pool = [&] {
    pin_leased_rows();
    pin(lease);
    return std::find_if(crowded.begin(), crowded.end(),
                        [&](int32_t pool) { return needed(pool) > pools_[pool].spec().limit; });
  };
  auto full = find_full_pool();
  if (full != crowded.end() && may_drop_prefetches && !prefetches_.empty()) {
    drop_prefetches(prefetches_.size());
    full = find_full_pool();
  }
  if (full != crowded.end()) throw CacheFull(*full, needed(*full));

  // Each pool goes back to its capacity, as far as it has rows that are not pinned.
  std::vector<Eviction> evictions;
  for (const int32_t pool : crowded) {
    const int64_t unpinned = map_.rows_in(pool) - pools_[pool].pinned();
    Slots victims = pools_[pool].choose_victims(lesser(excess(pool), unpinned));
    const Slots dirty = dirty_among(pools_[pool], victims);
    evictions.push_back({pool, std::move(victims), dirty.empty() ? nullptr : save(pool, dirty)});
  }
  return evictions;
}

void RowCache::replace_rows(const std::shared_ptr<Lease>& lease, std::vector<MissingRows> missing,
                            const std::vector<Eviction>& evictions) {
  for (const Eviction& eviction : evictions) {
    evict(eviction.pool, eviction.victims);
    stats_.evictions += static_cast<int64_t>(eviction.victims.size());
  }
  map_.place(*lease, missing);
  std::vector<Slots> slots(pools_.size());
  for (const MissingRows& rows : missing) {
    slots[rows.pool].insert(slots[rows.pool].end(), rows.slots.begin(), rows.slots.end());
  }

  // Reads go first: the caller waits for them, but not for the writes.
  for (int32_t pool = 0; pool < static_cast<int32_t>(pools_.size()); ++pool) {
    if (slots[pool].empty()) continue;
    stats_.misses += static_cast<int64_t>(slots[pool].size());
    pools_[pool].start_loading(slots[pool]);
    const auto rows =
        std::make_shared<Rows>(map_.keys_in(pool, slots[pool]), pools_[pool].spec().row_bytes);
    loads_.push_back({lease, pool, std::move(slots[pool]), rows, backing_.read(rows)});
  }
  for (const Eviction& eviction : evictions) {
    if (eviction.changed_rows) backing_.write(eviction.changed_rows);
  }
}

void RowCache::evict(int32_t pool, const Slots& slots) {
  map_.erase(pool, slots);
  pools_[pool].release(slots);
}

std::shared_ptr<Rows> RowCache::save(int32_t pool, const Slots& slots) const {
  return pools_[pool].save(slots, map_.keys_in(pool, slots));
}

void RowCache::pin_leased_rows() {
  for (SlotPool& pool : pools_) pool.unpin_all();
  for (const auto& other : leases_) {
    if (const auto lease = other.lock()) pin(*lease);
  }
}

void RowCache::pin(const Lease& lease) {
  for (const Lease::Piece& piece : lease.pieces) {
    pools_[piece.pool].pin(&lease.indices[piece.begin], piece.end - piece.begin);
  }
}

bool RowCache::has_loading_rows(const Lease& lease) const {
  return std::any_of(lease.pieces.begin(), lease.pieces.end(), [&](const Lease::Piece& piece) {
    const SlotPool& pool = pools_[piece.pool];
    return std::any_of(lease.indices.get() + piece.begin, lease.indices.get() + piece.end,
                       [&](int64_t slot) { return slot >= 0 && pool.is_loading(slot); });
  });
}

// Finishes all loads of the oldest batch that has any.
void RowCache::finish_load() {
  const uint64_t number = loads_.front().lease->number;
  while (!loads_.empty() && loads_.front().lease->number == number) {
    const Load& load = loads_.front();
    load.done.get();
    pools_[load.pool].load(load.slots, *load.rows);
    loads_.pop_front();
  }
}

void RowCache::drop_prefetches(size_t count) {
  for (; count > 0; --count) {
    while (!loads_.empty() && loads_.front().lease->number <= prefetches_.front()->number) {
      finish_load();
    }
    prefetches_.pop_front();
  }
}

void RowCache::use(const Lease& lease, const std::vector<uint8_t>& written) {
  may_be_dirty_ = may_be_dirty_ || !written.empty();
  lease.team.for_each(static_cast<int64_t>(lease.pieces.size()), [&](int64_t task, int /*worker*/) {
    const Lease::Piece& piece = lease.pieces[task];
    pools_[piece.pool].use(&lease.indices[piece.begin], piece.end - piece.begin,
                           !written.empty() && written[piece.table] != 0);
  });
}

std::shared_ptr<Rows> RowCache::read(int32_t table, const std::vector<int64_t>& ids) {
  const int32_t pool = map_.pool_of(table);
  write_back(pool, dirty_among(pools_[pool], map_.find(table, ids)));
  auto rows = std::make_shared<Rows>(Keys{std::vector(ids.size(), table), ids},
                                     pools_[pool].spec().row_bytes);
  backing_.read(rows).get();
  return rows;
}

void RowCache::write(int32_t table, const std::shared_ptr<Rows>& rows) {
  discard(table, rows->keys().ids);
  backing_.write(rows);
  backing_.wait();
}

void RowCache::erase(int32_t table, const std::vector<int64_t>& ids, Store& source) {
  const Keys keys = {std::vector(ids.size(), table), ids};
  // If erasing fails, the rows that are left must not be older than the cache's were.
  const int32_t pool = map_.pool_of(table);
  write_back(pool, dirty_among(pools_[pool], map_.find(table, ids)));
  discard(table, ids);
  source.erase(keys);
}

void RowCache::write_back() {
  for (int32_t pool = 0; may_be_dirty_ && pool < static_cast<int32_t>(pools_.size()); ++pool) {
    write_back(pool, pools_[pool].dirty_slots());
  }
  may_be_dirty_ = false;
  backing_.wait();
}

// Packs some rows while those before them are written.
void RowCache::write_back(int32_t pool, const Slots& dirty) {
  const auto at_once =
      static_cast<ptrdiff_t>(divide_up(kWriteBackBytes, pools_[pool].spec().row_bytes));
  for (auto first = dirty.begin(); first != dirty.end();) {
    const Slots slots(first, first + lesser(at_once, dirty.end() - first));
    first += static_cast<ptrdiff_t>(slots.size());
    auto rows = save(pool, slots);
    backing_.wait();
    backing_.write(std::move(rows));
    pools_[pool].mark_clean(slots);
    ++generation_;
  }
}

void RowCache::discard(int32_t table, const std::vector<int64_t>& ids) {
  wait();
  const Slots slots = map_.find(table, ids);
  if (slots.empty()) return;
  evict(map_.pool_of(table), slots);
  cancel_leases();
}

void RowCache::discard_all() {
  wait();
  map_.clear();
  for (SlotPool& pool : pools_) pool.release_all();
  cancel_leases();
}

void RowCache::set_initializers(std::vector<Initializer> initializers) {
  wait();
  backing_.set_initializers(initializers);
  RowSlots::set_initializers(std::move(initializers));
}

void RowCache::reset(int32_t table, const Slots& slots, const host::Team& /*team*/) {
  const int32_t pool = map_.pool_of(table);
  Rows rows(map_.keys_in(pool, slots), pools_[pool].spec().row_bytes);
  for (size_t i = 0; i < rows.size(); ++i)
    initializers_[table].fill(rows.keys().ids[i], rows.row(i));
  pools_[pool].load(slots, rows);
}

void RowCache::cancel_leases() {
  leases_.clear();
  prefetches_.clear();
  ++generation_;
}

void RowCache::wait() {
  backing_.wait();
  while (!loads_.empty()) finish_load();
}

CacheStats RowCache::stats() {
  CacheStats stats = stats_;
  stats.rows_read = backing_.rows_read;
  stats.bytes_read = backing_.bytes_read;
  stats.rows_written = backing_.rows_written;
  stats.bytes_written = backing_.bytes_written;
  pin_leased_rows();
  for (int32_t pool = 0; pool < static_cast<int32_t>(pools_.size()); ++pool) {
    stats.cached_rows += map_.rows_in(pool);
    stats.pinned_rows += pools_[pool].pinned();
  }
  return stats;
}

}  // namespace tbe::cache
