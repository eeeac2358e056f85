// Invariants between calls:
// - An id is in its table's index exactly if a slot holds it, or is loading it.
// - A row that is not in a dirty slot is in the source, is on its way there, or has never changed.
// - No slot of a live, uncancelled hold is given to another row. A load keeps its hold alive.
#include "store/row_cache.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace tbe::store {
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
    : table_pools_(std::move(spec.table_pools)),
      feature_tables_(std::move(spec.feature_tables)),
      indexes_(spec.table_rows.size()),
      runtime_(runtime),
      backing_(std::move(source), std::move(spec.initializers)) {
  for (const int64_t rows : spec.table_rows) batch_.tables.emplace_back().rows = rows;
  pools_.reserve(spec.pools.size());
  for (PoolSpec& pool : spec.pools) {
    pools_.emplace_back(std::move(pool), spec.evicts_by_frequency ? SlotPool::kMaxUses : 1);
  }
}

std::shared_ptr<Hold> RowCache::find(const Request& request) {
  backing_.check();
  batch_.ids = {request.indices, request.offsets};
  const auto features = static_cast<int64_t>(feature_tables_.size());
  require_bag_counts(batch_.ids, features, request.batch_sizes);
  batch_.segments = request.batch_sizes.empty()
                        ? fixed_segments(batch_.tables, feature_tables_,
                                         batch_.ids.bags() / features, Pooling::kSum, 0)
                        : variable_segments(batch_.tables, feature_tables_, request.batch_sizes);
  auto hold = find_slots(batch_, table_pools_, indexes_, request.bounds, runtime_);
  hold->number = ++holds_made_;
  hold->generation = generation_;
  return hold;
}

std::shared_ptr<Hold> RowCache::acquire(const Request& request) {
  auto hold = find(request);
  admit(hold, true);
  const auto same = std::find_if(prefetches_.begin(), prefetches_.end(), [&](const auto& other) {
    return other->fingerprint == hold->fingerprint;
  });
  if (same != prefetches_.end()) drop_prefetches(same - prefetches_.begin() + 1);
  while (!loads_.empty() && has_loading_rows(*hold)) finish_load();
  stats_.lookups += hold->lookups;
  return hold;
}

void RowCache::prefetch(const Request& request) {
  if (prefetches_.size() == kMaxPrefetches) drop_prefetches(1);
  const auto hold = find(request);
  try {
    admit(hold, false);
  } catch (const CacheFull&) {
    return;  // the lookup will bring in what it needs
  }
  prefetches_.push_back(hold);
}

void RowCache::admit(const std::shared_ptr<Hold>& hold, bool may_drop_prefetches) {
  const auto is_gone = [](const auto& other) { return other.expired(); };
  holds_.erase(std::remove_if(holds_.begin(), holds_.end(), is_gone), holds_.end());
  const auto has_misses = [](const Hold::Piece& piece) { return piece.has_misses; };
  if (std::any_of(hold->pieces.begin(), hold->pieces.end(), has_misses)) {
    std::vector<Change> changes(pools_.size());
    try {
      list_missing(*hold, changes);
      choose_victims(*hold, changes, may_drop_prefetches);
    } catch (...) {
      for (const Change& change : changes) {
        for (size_t i = 0; i < change.missing.ids.size(); ++i) {
          IdIndex& index = indexes_[change.missing.tables[i]];
          const int64_t id = change.missing.ids[i];
          if (index.find(id) != IdIndex::kNone) index.erase(id);
        }
      }
      throw;
    }
    apply(hold, changes);
  }
  holds_.push_back(hold);
}

// Gives each distinct missing row a number within its pool. For now the index and the hold both
// have that number, flipped.
void RowCache::list_missing(Hold& hold, std::vector<Change>& changes) {
  for (const Hold::Piece& piece : hold.pieces) {
    if (!piece.has_misses) continue;
    IdIndex& index = indexes_[piece.table];
    Keys& missing = changes[piece.pool].missing;
    for (int64_t i = piece.begin; i < piece.end; ++i) {
      if (hold.indices[i] >= kNoRow) continue;
      const int64_t id = Hold::flip(hold.indices[i]);
      int32_t number = index.find(id);
      if (number == IdIndex::kNone) {
        number = static_cast<int32_t>(Hold::flip(static_cast<int64_t>(missing.size())));
        missing.add(piece.table, id);
        index.insert(id, number);
      }
      hold.indices[i] = number;
    }
  }
}

void RowCache::choose_victims(const Hold& hold, std::vector<Change>& changes,
                              bool may_drop_prefetches) {
  const auto incoming = [&](size_t pool) {
    return static_cast<int64_t>(changes[pool].missing.size());
  };
  std::vector<int32_t> crowded;
  for (int32_t pool = 0; pool < static_cast<int32_t>(pools_.size()); ++pool) {
    if (pools_[pool].must_evict_for(incoming(pool))) crowded.push_back(pool);
  }
  if (crowded.empty()) return;

  const auto needed = [&](int32_t pool) { return pools_[pool].pinned() + incoming(pool); };
  const auto find_full_pool = [&] {
    pin_held_rows();
    pin(hold);
    return std::find_if(crowded.begin(), crowded.end(),
                        [&](int32_t pool) { return needed(pool) > pools_[pool].spec().limit; });
  };
  auto full = find_full_pool();
  if (full != crowded.end() && may_drop_prefetches && !prefetches_.empty()) {
    drop_prefetches(prefetches_.size());
    full = find_full_pool();
  }
  if (full != crowded.end()) throw CacheFull(*full, needed(*full));

  for (const int32_t index : crowded) {
    SlotPool& pool = pools_[index];
    Change& change = changes[index];
    change.victims = pool.choose_victims(incoming(index));
    const Slots dirty = dirty_among(pool, change.victims);
    if (!dirty.empty()) change.evicted = pool.save(dirty);
  }
}

void RowCache::apply(const std::shared_ptr<Hold>& hold, std::vector<Change>& changes) {
  for (size_t index = 0; index < pools_.size(); ++index) {
    SlotPool& pool = pools_[index];
    Change& change = changes[index];
    evict(pool, change.victims);
    stats_.evictions += static_cast<int64_t>(change.victims.size());
    stats_.misses += static_cast<int64_t>(change.missing.size());
    for (size_t i = 0; i < change.missing.size(); ++i) {
      const int32_t table = change.missing.tables[i];
      change.slots.push_back(pool.take(table, change.missing.ids[i]));
      indexes_[table].assign(change.missing.ids[i], change.slots.back());
    }
  }
  for (const Hold::Piece& piece : hold->pieces) {
    for (int64_t i = piece.begin; piece.has_misses && i < piece.end; ++i) {
      int64_t& slot = hold->indices[i];
      if (slot < kNoRow) slot = changes[piece.pool].slots[Hold::flip(slot)];
    }
  }

  // Reads go first: the caller waits for them, but not for the writes.
  for (int32_t pool = 0; pool < static_cast<int32_t>(pools_.size()); ++pool) {
    Change& change = changes[pool];
    if (change.slots.empty()) continue;
    const auto rows =
        std::make_shared<Rows>(std::move(change.missing), pools_[pool].spec().row_bytes);
    loads_.push_back({hold, pool, std::move(change.slots), rows, backing_.read(rows)});
  }
  for (Change& change : changes) {
    if (change.evicted) backing_.write(std::move(change.evicted));
  }
}

void RowCache::evict(SlotPool& pool, const Slots& slots) {
  constexpr size_t kAhead = 16;
  for (size_t i = 0; i < slots.size(); ++i) {
    const int32_t later = slots[lesser(i + kAhead, slots.size() - 1)];
    indexes_[pool.table_in(later)].prefetch(pool.id_in(later));
    indexes_[pool.table_in(slots[i])].erase(pool.id_in(slots[i]));
    pool.release(slots[i]);
  }
}

void RowCache::pin_held_rows() {
  for (SlotPool& pool : pools_) pool.unpin_all();
  for (const auto& held : holds_) {
    if (const auto hold = held.lock()) pin(*hold);
  }
}

void RowCache::pin(const Hold& hold) {
  for (const Hold::Piece& piece : hold.pieces) {
    pools_[piece.pool].pin(&hold.indices[piece.begin], piece.end - piece.begin);
  }
}

bool RowCache::has_loading_rows(const Hold& hold) const {
  return std::any_of(hold.pieces.begin(), hold.pieces.end(), [&](const Hold::Piece& piece) {
    const SlotPool& pool = pools_[piece.pool];
    return std::any_of(hold.indices.get() + piece.begin, hold.indices.get() + piece.end,
                       [&](int64_t slot) { return slot >= 0 && pool.is_loading(slot); });
  });
}

// Finishes all loads of the oldest batch that has any.
void RowCache::finish_load() {
  const uint64_t number = loads_.front().hold->number;
  while (!loads_.empty() && loads_.front().hold->number == number) {
    const Load& load = loads_.front();
    load.done.get();
    pools_[load.pool].load(load.slots, *load.rows);
    loads_.pop_front();
  }
}

void RowCache::drop_prefetches(size_t count) {
  for (; count > 0; --count) {
    while (!loads_.empty() && loads_.front().hold->number <= prefetches_.front()->number) {
      finish_load();
    }
    prefetches_.pop_front();
  }
}

void RowCache::use(const Hold& hold, const std::vector<uint8_t>& written) {
  hold.team.for_each(static_cast<int64_t>(hold.pieces.size()), [&](int64_t task, int /*worker*/) {
    const Hold::Piece& piece = hold.pieces[task];
    pools_[piece.pool].use(&hold.indices[piece.begin], piece.end - piece.begin,
                           !written.empty() && written[piece.table] != 0);
  });
}

Slots RowCache::cached_slots(int32_t table, const std::vector<int64_t>& ids) const {
  Slots slots;
  for (const int64_t id : ids) {
    if (const int32_t slot = indexes_[table].find(id); slot != IdIndex::kNone)
      slots.push_back(slot);
  }
  std::sort(slots.begin(), slots.end());
  slots.erase(std::unique(slots.begin(), slots.end()), slots.end());
  return slots;
}

std::shared_ptr<Rows> RowCache::read(int32_t table, const std::vector<int64_t>& ids) {
  SlotPool& pool = pools_[table_pools_[table]];
  write_back(pool, dirty_among(pool, cached_slots(table, ids)));
  auto rows =
      std::make_shared<Rows>(Keys{std::vector(ids.size(), table), ids}, pool.spec().row_bytes);
  backing_.read(rows).get();
  return rows;
}

void RowCache::write(int32_t table, const std::vector<int64_t>& ids, const char* packed) {
  const auto rows = std::make_shared<Rows>(Keys{std::vector(ids.size(), table), ids},
                                           pools_[table_pools_[table]].spec().row_bytes);
  std::copy_n(packed, rows->bytes(), rows->row(0));
  discard(table, ids);
  backing_.write(rows);
  backing_.wait();
}

void RowCache::erase(int32_t table, const std::vector<int64_t>& ids, Store& source) {
  const Keys keys = {std::vector(ids.size(), table), ids};
  discard(table, ids);
  backing_.enqueue([&] { source.erase(keys); }).get();
}

void RowCache::write_back() {
  for (SlotPool& pool : pools_) write_back(pool, pool.dirty_slots());
  backing_.wait();
}

void RowCache::commit(Store& source, const std::string& metadata) {
  write_back();
  backing_.enqueue([&] { source.commit(metadata); }).get();
}

// Packs some rows while those before them are written.
void RowCache::write_back(SlotPool& pool, const Slots& dirty) {
  const auto at_once = static_cast<ptrdiff_t>(divide_up(kWriteBackBytes, pool.spec().row_bytes));
  for (auto first = dirty.begin(); first != dirty.end();) {
    const Slots slots(first, first + lesser(at_once, dirty.end() - first));
    first += static_cast<ptrdiff_t>(slots.size());
    auto rows = pool.save(slots);
    backing_.wait();
    backing_.write(std::move(rows));
    pool.mark_clean(slots);
    ++generation_;
  }
}

void RowCache::discard(int32_t table, const std::vector<int64_t>& ids) {
  wait();
  const Slots slots = cached_slots(table, ids);
  if (slots.empty()) return;
  evict(pools_[table_pools_[table]], slots);
  cancel_holds();
}

void RowCache::discard_all() {
  wait();
  indexes_ = std::vector<IdIndex>(indexes_.size());
  for (SlotPool& pool : pools_) pool.release_all();
  cancel_holds();
}

void RowCache::cancel_holds() {
  holds_.clear();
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
  pin_held_rows();
  for (const SlotPool& pool : pools_) {
    stats.cached_rows += pool.rows();
    stats.pinned_rows += pool.pinned();
  }
  return stats;
}

}  // namespace tbe::store
