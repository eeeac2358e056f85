#include "cache/usage_tracker.h"

#include <algorithm>
#include <utility>

#include "host/checked_batch.h"

namespace tbe::cache {
namespace {

constexpr int64_t kAhead = 96;
constexpr size_t kBytesAtOnce = size_t{16} << 20;

// Calls body(position, slot) for each id of the piece that has a slot, with its usage prefetched.
template <class Body>
TBE_INLINE void for_each_slot(const Lease& lease, const Lease::Piece& piece, const Usage* usage,
                              Body&& body) {
  const int64_t* slots = lease.indices.get();
  for (int64_t i = piece.begin, end = piece.end; i < end; ++i) {
    host::prefetch(usage + greater<int64_t>(slots[lesser(i + kAhead, end - 1)], 0));
    if (slots[i] >= 0) body(i, slots[i]);
  }
}

// Counts the ids in these slots as seen in a step. Negative slots are skipped, and there are at
// most kLookupTaskItems. `trained`, if not null, gets the slots that the step had not seen before.
void count_slots(const int64_t* slots, int64_t count, Usage* __restrict usage, int64_t step,
                 Census& census, Slots* trained) {
  const int64_t stamp = step * kStampsPerStep + kLastTrainedCohort;
  int64_t old_stamps[host::kLookupTaskItems];
  int32_t new_slots[host::kLookupTaskItems];
  int64_t rows = 0;
  for (int64_t i = 0; i < count; ++i) {
    host::prefetch(usage + greater<int64_t>(slots[lesser(i + kAhead, count - 1)], 0));
    if (slots[i] < 0) continue;
    // Without a branch: whether an id has come before in this step cannot be predicted.
    Usage& own = usage[slots[i]];
    old_stamps[rows] = own.stamp;
    new_slots[rows] = static_cast<int32_t>(slots[i]);
    rows += own.stamp != stamp ? 1 : 0;
    own = {own.count + 1, stamp};
  }
  if (rows == 0) return;
  census.move(old_stamps, rows, stamp);
  if (trained != nullptr) trained->insert(trained->end(), new_slots, new_slots + rows);
}

// The positions of the last of equal ids.
std::vector<size_t> last_of_each(const std::vector<int64_t>& ids) {
  host::IdIndex seen;
  seen.reserve(ids.size());
  std::vector<size_t> positions;
  for (size_t i = ids.size(); i-- > 0;) {
    if (seen.find(ids[i]) != host::IdIndex::kNone) continue;
    seen.insert(ids[i], 0);
    positions.push_back(i);
  }
  return positions;
}

}  // namespace

// The positions in a lease of one table's ids that have no row.
struct UsageTracker::RowlessIds {
  int32_t table;
  std::vector<int64_t> positions;
};

UsageTracker::UsageTracker(const std::vector<std::optional<Retention>>& tables,
                           std::shared_ptr<Store> store)
    : tables_(tables.size()), store_(std::move(store)) {
  for (size_t table = 0; table < tables.size(); ++table) {
    tables_[table].is_hashed = tables[table].has_value();
    tables_[table].retention = tables[table].value_or(Retention{});
  }
  resume(0, std::vector<SavedCensus>(tables.size()));
}

void UsageTracker::resume(int64_t step, const std::vector<SavedCensus>& saved) {
  step_ = step;
  for (int32_t table = 0; table < static_cast<int32_t>(tables_.size()); ++table) {
    if (!tables_[table].is_hashed) continue;
    tables_[table].census = Census(tables_[table].retention.forgets(), saved.at(table));
    store_->set_horizon(table, saved[table].horizon);
  }
}

void UsageTracker::admit(RowSlots& slots, Lease& lease) {
  const std::vector<RowlessIds> rowless = find_rowless(slots, lease);
  hold_back(slots, lease, rowless);
  for (const auto& [table, positions] : rowless) {
    Usage* usage = slots.usage(slots.map().pool_of(table));
    Slots stale;
    stale.reserve(positions.size());
    for (const int64_t position : positions) {
      const int64_t slot = lease.indices[position];
      if (slot == kNoRow || usage[slot].stamp == kNoRowStamp) continue;
      usage[slot].stamp = kNoRowStamp;  // so that it is listed once
      stale.push_back(static_cast<int32_t>(slot));
    }
    for (const int32_t slot : stale) usage[slot].stamp = kUnfilledStamp;  // in case reset() fails
    if (!stale.empty()) slots.reset(table, stale, lease.team);
  }
}

// Without admission, and until a row is forgotten, every slot is right as it is.
std::vector<UsageTracker::RowlessIds> UsageTracker::find_rowless(RowSlots& slots,
                                                                 const Lease& lease) const {
  std::vector<const Lease::Piece*> pieces;
  for (const Lease::Piece& piece : lease.pieces) {
    const HashedTable& table = tables_[piece.table];
    if (table.retention.admit_after > 0 || table.census.horizon() > 0) pieces.push_back(&piece);
  }
  std::vector<std::vector<int64_t>> found(pieces.size());
  lease.team.for_each(static_cast<int64_t>(pieces.size()), [&](int64_t task, int /*worker*/) {
    const Usage* usage = slots.usage(pieces[task]->pool);
    const int64_t horizon = tables_[pieces[task]->table].census.horizon();
    std::vector<int64_t> positions;
    for_each_slot(lease, *pieces[task], usage, [&](int64_t position, int64_t slot) {
      if (usage[slot].stamp <= horizon) positions.push_back(position);
    });
    found[task] = std::move(positions);
  });

  std::vector<RowlessIds> tables;
  for (size_t task = 0; task < pieces.size(); ++task) {
    if (found[task].empty()) continue;
    const int32_t table = pieces[task]->table;
    if (tables.empty() || tables.back().table != table) tables.push_back({table, {}});
    std::vector<int64_t>& positions = tables.back().positions;
    positions.insert(positions.end(), found[task].begin(), found[task].end());
  }
  return tables;
}

// Leases the counters of the ids without a row, as a batch with one bag for each table.
void UsageTracker::hold_back(RowSlots& slots, Lease& lease,
                             const std::vector<RowlessIds>& rowless) const {
  std::vector<int64_t> ids;
  std::vector<int64_t> offsets = {0};
  std::vector<int32_t> counter_tables;
  std::vector<int64_t> thresholds;
  for (const auto& [table, positions] : rowless) {
    const Retention& retention = tables_[table].retention;
    if (retention.admit_after == 0) continue;
    const int64_t* ids_by_slot = slots.map().ids_in(slots.map().pool_of(table));
    for (const int64_t position : positions) ids.push_back(ids_by_slot[lease.indices[position]]);
    lease.counted_positions.insert(lease.counted_positions.end(), positions.begin(),
                                   positions.end());
    offsets.push_back(static_cast<int64_t>(ids.size()));
    counter_tables.push_back(retention.counters);
    thresholds.push_back(retention.admit_after);
  }
  if (ids.empty()) return;
  const IntArray indices = {ids.data(), offsets.back()};
  lease.counters = slots.acquire(
      {indices, {offsets.data(), static_cast<int64_t>(offsets.size())}, counter_tables, {}});

  const std::vector<Lease::Pieces> tables = lease.counters->by_table();
  lease.team.for_each(static_cast<int64_t>(tables.size()), [&](int64_t task, int /*worker*/) {
    const int64_t horizon = tables_[counter_tables[task]].census.horizon();
    for (const Lease::Piece& piece : tables[task]) {
      Usage* usage = slots.usage(piece.pool);
      for_each_slot(*lease.counters, piece, usage, [&](int64_t position, int64_t slot) {
        if (usage[slot].stamp <= horizon) usage[slot] = {};
        if (usage[slot].count < thresholds[task]) {
          lease.indices[lease.counted_positions[position]] = kNoRow;
        }
      });
    }
  });
}

void UsageTracker::count_step(RowSlots& slots, const std::vector<TrainingLease>& leases,
                              const std::vector<int32_t>& frozen, const Gather& gather) {
  ++step_;
  for (HashedTable& table : tables_) table.trained.clear();
  for (const auto& [lease, trains] : leases) count(slots, *lease, trains);

  const std::vector<int32_t> forgetting = expire(frozen);
  std::vector<CappedTable> capped;
  for (const int32_t number : forgetting) {
    HashedTable& table = tables_[number];
    const int32_t pool = slots.map().pool_of(number);
    if (table.retention.cap == 0) continue;
    capped.push_back({table.retention.cap, table.census, table.trained, slots.map().ids_in(pool),
                      slots.usage(pool)});
  }
  keep_caps(capped, gather, leases.empty() ? host::Team() : leases[0].first->team);
  publish(slots, forgetting);
}

void UsageTracker::count(RowSlots& slots, const Lease& lease, const std::vector<uint8_t>& trains) {
  std::vector<uint8_t> written(tables_.size());
  std::vector<int32_t> owners(tables_.size());  // of counters
  for (int32_t table = 0; table < static_cast<int32_t>(trains.size()); ++table) {
    written[table] = tables_[table].is_hashed ? trains[table] : 0;
    if (const int32_t counters = tables_[table].retention.counters; counters != kNoTable) {
      written[counters] = written[table];
      owners[counters] = table;
    }
  }
  const auto for_each_written = [&](const Lease& some, auto&& body) {
    const std::vector<Lease::Pieces> tables = some.by_table();
    lease.team.for_each(static_cast<int64_t>(tables.size()), [&](int64_t task, int /*worker*/) {
      if (written[tables[task].table()] != 0) body(tables[task]);
    });
    slots.use(some, written);
  };
  if (lease.counters) {
    for_each_written(*lease.counters, [&](const Lease::Pieces& pieces) {
      count_counters(slots, lease, pieces, owners[pieces.table()]);
    });
  }
  for_each_written(lease, [&](const Lease::Pieces& pieces) {
    count_rows(slots.usage(pieces.first->pool), lease, pieces);
  });
}

void UsageTracker::count_rows(Usage* usage, const Lease& lease, const Lease::Pieces& pieces) {
  HashedTable& table = tables_[pieces.table()];
  for (const Lease::Piece& piece : pieces) {
    count_slots(&lease.indices[piece.begin], piece.end - piece.begin, usage, step_, table.census,
                table.retention.cap > 0 ? &table.trained : nullptr);
  }
}

// An id that has been admitted hands its count over to its new row.
void UsageTracker::count_counters(RowSlots& slots, const Lease& lease, const Lease::Pieces& pieces,
                                  int32_t table) {
  HashedTable& counters = tables_[pieces.table()];
  Usage* usage = slots.usage(pieces.first->pool);
  Usage* row_usage = slots.usage(slots.map().pool_of(table));
  std::vector<int64_t> waiting;
  for (const Lease::Piece& piece : pieces) {
    waiting.clear();
    for_each_slot(*lease.counters, piece, usage, [&](int64_t position, int64_t slot) {
      const int64_t row = lease.indices[lease.counted_positions[position]];
      if (row == kNoRow) {
        waiting.push_back(slot);
      } else if (usage[slot].stamp != kNoRowStamp) {
        counters.census.remove(usage[slot].stamp);
        row_usage[row].count += std::exchange(usage[slot], {}).count;
      }
    });
    count_slots(waiting.data(), static_cast<int64_t>(waiting.size()), usage, step_, counters.census,
                &counters.trained);
  }
}

// Returns the tables that may forget rows now.
std::vector<int32_t> UsageTracker::expire(const std::vector<int32_t>& frozen) {
  std::vector<bool> is_frozen(tables_.size());
  for (const int32_t table : frozen) {
    is_frozen.at(table) = true;
    const int32_t counters = tables_[table].retention.counters;
    if (counters != kNoTable) is_frozen[counters] = true;
  }
  std::vector<int32_t> forgetting;
  for (int32_t table = 0; table < static_cast<int32_t>(tables_.size()); ++table) {
    const Retention& retention = tables_[table].retention;
    if (is_frozen[table] || !retention.forgets()) continue;
    forgetting.push_back(table);
    if (retention.expire_after > 0 && retention.expire_after <= step_) {
      tables_[table].census.raise_horizon(last_stamp_of(step_ - retention.expire_after));
    }
  }
  return forgetting;
}

void UsageTracker::publish(RowSlots& slots, const std::vector<int32_t>& tables) {
  for (const int32_t table : tables) store_->set_horizon(table, tables_[table].census.horizon());
  slots.outdate_leases();
}

void UsageTracker::skip_to(RowSlots& slots, int64_t step, const std::vector<int32_t>& frozen) {
  step_ = step;
  publish(slots, expire(frozen));
}

std::shared_ptr<Rows> UsageTracker::read(RowSlots& slots, int32_t table,
                                         const std::vector<int64_t>& ids) {
  auto rows = slots.read(table, ids);
  for (size_t i = 0; tables_[table].is_hashed && i < ids.size(); ++i) {
    const int64_t stamp = usage_of(*rows, i).stamp;
    if (stamp != kNoRowStamp && stamp <= tables_[table].census.horizon()) {
      slots.initializer(table).fill(ids[i], rows->row(i));
    }
  }
  return rows;
}

// The census changes first, since a write that fails now is made later.
void UsageTracker::write(RowSlots& slots, int32_t table, const std::shared_ptr<Rows>& rows) {
  if (!tables_[table].is_hashed) return slots.write(table, rows);
  const std::vector<int64_t>& ids = rows->keys().ids;
  const int32_t counter_table = tables_[table].retention.counters;
  const auto old = read(slots, table, ids);
  const auto counters = counter_table == kNoTable ? nullptr : read(slots, counter_table, ids);
  Census& census = tables_[table].census;
  std::vector<int64_t> counted;
  for (const size_t i : last_of_each(ids)) {
    Usage usage = usage_of(*rows, i);
    if (usage.stamp <= census.horizon()) {
      usage = {counters ? usage_of(*counters, i).count : 0, stamp_of_written_row(ids[i], step_)};
      set_usage(*rows, i, usage);
      if (usage.count > 0) counted.push_back(ids[i]);
    }
    census.add(usage.stamp, 1);
    if (const int64_t stamp = usage_of(*old, i).stamp; stamp > kNoRowStamp) census.remove(stamp);
  }
  slots.outdate_leases();
  slots.write(table, rows);
  if (!counted.empty()) erase(slots, counter_table, counted);
}

void UsageTracker::erase(RowSlots& slots, int32_t table, std::vector<int64_t> ids) {
  if (!tables_[table].is_hashed) return slots.erase(table, ids, *store_);
  std::sort(ids.begin(), ids.end());
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  for (const int32_t each : {table, tables_[table].retention.counters}) {
    if (each == kNoTable) continue;
    const auto old = read(slots, each, ids);
    slots.outdate_leases();
    slots.erase(each, ids, *store_);
    for (size_t i = 0; i < ids.size(); ++i) {
      const int64_t stamp = usage_of(*old, i).stamp;
      if (stamp > kNoRowStamp) tables_[each].census.remove(stamp);
    }
  }
}

SavedCensus take_census(Store& store, int32_t table, size_t row_bytes, int64_t horizon) {
  store.set_horizon(table, horizon);
  SavedCensus census = {horizon, 0, {}};
  const size_t limit = divide_up(kBytesAtOnce, row_bytes);
  uint64_t cursor = 0;
  for (std::vector<int64_t> ids; !(ids = store.list(table, cursor, limit)).empty();) {
    Rows rows({std::vector(ids.size(), table), ids}, row_bytes);
    store.read(rows);
    for (size_t i = 0; i < ids.size(); ++i) ++census.by_stamp[usage_of(rows, i).stamp];
    census.rows += static_cast<int64_t>(ids.size());
  }
  return census;
}

}  // namespace tbe::cache
