#include "cache/direct_slots.h"

#include <algorithm>
#include <utility>

namespace tbe::cache {
namespace {

constexpr size_t kRowsPerTask = 512;
constexpr int64_t kLeasedIdsPerNewSlot = 4;
constexpr size_t kBytesAhead = 2048;

template <class T, class Condition>
void erase_where(std::vector<T>& items, Condition&& condition) {
  items.erase(std::remove_if(items.begin(), items.end(), condition), items.end());
}

}  // namespace

DirectSlots::DirectSlots(std::shared_ptr<MemoryStore> store, std::vector<Initializer> initializers,
                         const std::vector<int32_t>& unfilled_tables, Runtime& runtime)
    : RowSlots(std::move(initializers)),
      store_(std::move(store)),
      is_unfilled_(initializers_.size()),
      runtime_(runtime),
      is_leased_(store_->specs().size()) {
  for (const int32_t table : unfilled_tables) is_unfilled_.at(table) = true;
}

std::shared_ptr<Lease> DirectSlots::acquire(const Request& request) {
  auto lease = store_->map().find(request, runtime_);
  lease->generation = generation_;
  erase_where(leases_, [](const auto& other) { return other.expired(); });
  // Freeing reads all leases, so while earlier ones live it waits until that is worth it.
  int64_t leased_ids = 0;
  for (const auto& other : live_leases()) leased_ids += other->size;
  leases_.push_back(lease);
  if (!provisional_.empty() && leased_ids <= kLeasedIdsPerNewSlot * new_slots_) free_unused_slots();
  if (lease->misses > 0) add_missing(lease, request);
  stats_.lookups += lease->lookups;
  return lease;
}

void DirectSlots::add_missing(const std::shared_ptr<Lease>& lease, const Request& request) {
  SlotMap& map = store_->map();
  std::vector<MissingRows> missing = map.list_missing(*lease, request);
  std::vector<std::pair<const MissingRows*, size_t>> tasks;  // each with its first row
  try {
    const std::vector<int64_t> incoming = count_by_pool(missing, store_->specs().size());
    for (int32_t pool = 0; pool < static_cast<int32_t>(incoming.size()); ++pool) {
      const int64_t needed = map.rows_in(pool) + incoming[pool];
      if (needed > store_->specs()[pool].limit) throw CacheFull(pool, needed);
      if (incoming[pool] > 0) store_->make_room(pool, incoming[pool]);
    }
    for (const MissingRows& rows : missing) {
      for (size_t row = 0; row < rows.ids.size(); row += kRowsPerTask)
        tasks.emplace_back(&rows, row);
    }
    provisional_.reserve(provisional_.size() + missing.size());
  } catch (...) {
    map.forget(missing);
    throw;
  }

  map.place(*lease, missing);
  lease->team.for_each(static_cast<int64_t>(tasks.size()), [&](int64_t task, int /*worker*/) {
    const auto [rows, first] = tasks[task];
    const size_t count = lesser(kRowsPerTask, rows->ids.size() - first);
    int64_t* ids = store_->ids(rows->pool);
    Usage* usage = store_->usage(rows->pool);
    for (size_t i = first; i < first + count; ++i) {
      ids[rows->slots[i]] = rows->ids[i];
      usage[rows->slots[i]] = {0, kUnfilledStamp};
    }
    if (!is_unfilled_[rows->table]) fill(rows->table, &rows->slots[first], count);
  });
  for (MissingRows& rows : missing) {
    stats_.misses += static_cast<int64_t>(rows.slots.size());
    new_slots_ += static_cast<int64_t>(rows.slots.size());
    provisional_.push_back({lease, rows.table, std::move(rows.slots)});
  }
}

void DirectSlots::fill(int32_t table, const int32_t* slots, size_t count) const {
  const int32_t pool = map().pool_of(table);
  const Initializer& first = initializers_[table];
  const int64_t* ids = store_->ids(pool);
  for (const Column& column : store_->columns(pool).columns) {
    const size_t ahead = divide_up(kBytesAhead, greater<size_t>(column.bytes, host::kCacheLine));
    for (size_t i = 0; i < count; ++i) {
      host::prefetch(column.base + slots[lesser(i + ahead, count - 1)] * column.bytes,
                     static_cast<int64_t>(column.bytes));
      char* target = column.base + slots[i] * column.bytes;
      if (column.offset == 0) {
        first.fill_weights(ids[slots[i]], target);
      } else if (column.bytes == sizeof(float)) {  // the usual per-row state, without a call
        std::memcpy(target, first.blank.data() + column.offset, sizeof(float));
      } else {
        std::memcpy(target, first.blank.data() + column.offset, column.bytes);
      }
    }
  }
  for (size_t i = 0; i < count; ++i) store_->usage(pool)[slots[i]] = {};
}

void DirectSlots::reset(int32_t table, const Slots& slots, const host::Team& team) {
  const auto tasks = static_cast<int64_t>(divide_up(slots.size(), kRowsPerTask));
  team.for_each(tasks, [&](int64_t task, int /*worker*/) {
    const size_t first = task * kRowsPerTask;
    fill(table, &slots[first], lesser(kRowsPerTask, slots.size() - first));
  });
}

// The rows of a hashed table come into being in its UsageTracker instead.
void DirectSlots::use(const Lease& lease, const std::vector<uint8_t>& written) {
  if (provisional_.empty() || written.empty()) return;
  for (const Lease::Piece& piece : lease.pieces) {
    if (written[piece.table] == 0 || store_->specs()[piece.pool].has_usage) continue;
    Usage* usage = store_->usage(piece.pool);
    for (int64_t i = piece.begin; i < piece.end; ++i) {
      if (lease.indices[i] >= 0) usage[lease.indices[i]].stamp = MemoryStore::kHasRowStamp;
    }
  }
}

// A later lease may have found a slot that an earlier one took.
void DirectSlots::free_unused_slots() {
  new_slots_ = 0;
  std::vector<NewSlots*> abandoned;
  for (NewSlots& taken : provisional_) {
    if (!leases_.empty() && !taken.lease.expired()) continue;
    const Usage* usage = store_->usage(map().pool_of(taken.table));
    erase_where(taken.slots, [&](int32_t slot) { return usage[slot].stamp > kNoRowStamp; });
    if (!taken.slots.empty()) abandoned.push_back(&taken);
  }
  if (!abandoned.empty()) {
    // Held, since a lease that another thread drops meanwhile would leave its marks behind.
    const std::vector<std::shared_ptr<const Lease>> live = live_leases();
    mark_slots(live, true);
    for (NewSlots* taken : abandoned) {
      const int32_t pool = map().pool_of(taken->table);
      Slots& slots = taken->slots;
      const auto unused = std::partition(slots.begin(), slots.end(),
                                         [&](int32_t slot) { return is_leased_[pool][slot]; });
      store_->map().erase(pool, Slots(unused, slots.end()));
      slots.erase(unused, slots.end());
    }
    mark_slots(live, false);
  }
  erase_where(provisional_, [](const NewSlots& taken) { return taken.slots.empty(); });
}

std::vector<std::shared_ptr<const Lease>> DirectSlots::live_leases() const {
  std::vector<std::shared_ptr<const Lease>> live;
  for (const auto& each : leases_) {
    if (auto lease = each.lock()) live.push_back(std::move(lease));
  }
  return live;
}

void DirectSlots::mark_slots(const std::vector<std::shared_ptr<const Lease>>& leases, bool mark) {
  for (int32_t pool = 0; pool < static_cast<int32_t>(is_leased_.size()); ++pool) {
    is_leased_[pool].resize(map().extent(pool));
  }
  for (const auto& lease : leases) {
    for (const Lease::Piece& piece : lease->pieces) {
      for (int64_t i = piece.begin; i < piece.end; ++i) {
        if (lease->indices[i] >= 0) is_leased_[piece.pool][lease->indices[i]] = mark;
      }
    }
  }
}

void DirectSlots::cancel_leases() {
  ++generation_;
  leases_.clear();
  free_unused_slots();
}

void DirectSlots::outdate_leases() {
  cancel_leases();
  store_->reclaim({runtime_, runtime_.thread_count()});
}

std::shared_ptr<Rows> DirectSlots::read(int32_t table, const std::vector<int64_t>& ids) {
  auto rows = std::make_shared<Rows>(Keys{std::vector(ids.size(), table), ids},
                                     store_->specs()[map().pool_of(table)].row_bytes);
  const std::vector<uint8_t> found = store_->read(*rows);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (found[i] == 0) initializers_[table].fill(ids[i], rows->row(i));
  }
  return rows;
}

void DirectSlots::write(int32_t /*table*/, const std::shared_ptr<Rows>& rows) {
  cancel_leases();
  store_->write(*rows);
}

void DirectSlots::erase(int32_t table, const std::vector<int64_t>& ids, Store& /*store*/) {
  cancel_leases();
  store_->erase({std::vector(ids.size(), table), ids});
}

CacheStats DirectSlots::stats() {
  CacheStats stats = stats_;
  for (int32_t pool = 0; pool < static_cast<int32_t>(is_leased_.size()); ++pool) {
    stats.cached_rows += map().rows_in(pool);
  }
  return stats;
}

}  // namespace tbe::cache
