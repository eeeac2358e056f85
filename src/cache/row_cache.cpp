// Invariants between calls:
// - An id is in the slot map exactly if a slot holds it, or is loading it.
// - A row that is not in a dirty slot is in the source, is on its way there, or has never changed.
// - No slot of a live, uncancelled lease is given to another row. A load keeps its lease alive.
#include "cache/row_cache.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/errors.h"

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

std::vector<int64_t> limits_of(const std::vector<PoolSpec>& pools) {
  std::vector<int64_t> limits;
  limits.reserve(pools.size());
  for (const PoolSpec& pool : pools) limits.push_back(pool.limit);
  return limits;
}

}  // namespace

RowCache::RowCache(CacheSpec spec, std::shared_ptr<RowSource> source, Runtime& runtime)
    : map_(std::move(spec.table_pools), limits_of(spec.pools)),
      runtime_(runtime),
      backing_(std::move(source), std::move(spec.initializers)) {
  for (const int64_t rows : spec.table_rows) batch_.tables.emplace_back().rows = rows;
  pools_.reserve(spec.pools.size());
  for (PoolSpec& pool : spec.pools) {
    pools_.emplace_back(std::move(pool), spec.evicts_by_frequency ? SlotPool::kMaxUses : 1);
  }
}

std::shared_ptr<Lease> RowCache::find(const Request& request) {
  backing_.check();
  for (const int32_t table : request.feature_tables) {
    require(static_cast<size_t>(table) < batch_.tables.size(), "there is no table ", table);
  }
  batch_.ids = {request.indices, request.offsets};
  batch_.segments = segments_of_ids(batch_, request.feature_tables, request.batch_sizes);
  auto lease = map_.find(batch_, request.bounds, runtime_);
  lease->number = ++leases_made_;
  lease->generation = generation_;
  return lease;
}

std::shared_ptr<Lease> RowCache::acquire(const Request& request) {
  auto lease = find(request);
  admit(lease, true);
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
    admit(lease, false);
  } catch (const CacheFull&) {
    return;  // the lookup will bring in what it needs
  }
  prefetches_.push_back(lease);
}

void RowCache::admit(const std::shared_ptr<Lease>& lease, bool may_drop_prefetches) {
  const auto is_gone = [](const auto& other) { return other.expired(); };
  leases_.erase(std::remove_if(leases_.begin(), leases_.end(), is_gone), leases_.end());
  const auto has_misses = [](const Lease::Piece& piece) { return piece.has_misses; };
  if (std::any_of(lease->pieces.begin(), lease->pieces.end(), has_misses)) {
    std::vector<Keys> missing(pools_.size());
    std::vector<Eviction> evictions;
    try {
      map_.list_missing(*lease, missing);
      evictions = choose_victims(*lease, missing, may_drop_prefetches);
    } catch (...) {
      map_.forget(missing);
      throw;
    }
    replace_rows(lease, std::move(missing), evictions);
  }
  leases_.push_back(lease);
}

std::vector<RowCache::Eviction> RowCache::choose_victims(const Lease& lease,
                                                         const std::vector<Keys>& missing,
                                                         bool may_drop_prefetches) {
  const auto incoming = [&](size_t pool) { return static_cast<int64_t>(missing[pool].size()); };
  const auto excess = [&](int32_t pool) {
    return map_.rows_in(pool) + incoming(pool) - pools_[pool].spec().capacity;
  };
  std::vector<int32_t> crowded;
  for (int32_t pool = 0; pool < static_cast<int32_t>(pools_.size()); ++pool) {
    if (incoming(pool) > 0 && excess(pool) > 0) crowded.push_back(pool);
  }
  if (crowded.empty()) return {};

  const auto needed = [&](int32_t pool) { return pools_[pool].pinned() + incoming(pool); };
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

void RowCache::replace_rows(const std::shared_ptr<Lease>& lease, std::vector<Keys> missing,
                            const std::vector<Eviction>& evictions) {
  for (const Eviction& eviction : evictions) {
    evict(eviction.pool, eviction.victims);
    stats_.evictions += static_cast<int64_t>(eviction.victims.size());
  }
  std::vector<Slots> slots = map_.place(*lease, missing);

  // Reads go first: the caller waits for them, but not for the writes.
  for (int32_t pool = 0; pool < static_cast<int32_t>(pools_.size()); ++pool) {
    if (slots[pool].empty()) continue;
    stats_.misses += static_cast<int64_t>(slots[pool].size());
    pools_[pool].start_loading(slots[pool]);
    const auto rows =
        std::make_shared<Rows>(std::move(missing[pool]), pools_[pool].spec().row_bytes);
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

void RowCache::write(int32_t table, const std::vector<int64_t>& ids, const char* packed) {
  const auto rows = std::make_shared<Rows>(Keys{std::vector(ids.size(), table), ids},
                                           pools_[map_.pool_of(table)].spec().row_bytes);
  std::copy_n(packed, rows->bytes(), rows->row(0));
  discard(table, ids);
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
  backing_.set_initializers(std::move(initializers));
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
