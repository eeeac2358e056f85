#include "cache/slot_map.h"

#include <algorithm>
#include <numeric>

#include "core/errors.h"
#include "host/checked_batch.h"

namespace tbe::cache {
namespace {

using host::IdIndex;

constexpr int64_t kAhead = 96;  // ids whose buckets have been asked for
constexpr int64_t kMissing = -2;

// Maps [0, ...) to [..., -2], and back.
constexpr int64_t flip(int64_t value) { return kMissing - value; }

struct Findings {
  int64_t lookups = 0;
  int64_t misses = 0;
  uint64_t fingerprint = 0;
  bool has_bad_index = false;
};

std::vector<Lease::Piece> cut_into_pieces(const BatchView& batch,
                                          const std::vector<int32_t>& table_pools) {
  std::vector<Lease::Piece> pieces;
  for (int64_t index = 0; index < batch.segment_count; ++index) {
    const Segment& segment = batch.segments[index];
    const int64_t end = batch.offsets[segment.end_bag];
    for (int64_t id = batch.offsets[segment.first_bag]; id < end; id += host::kLookupTaskItems) {
      pieces.push_back({segment.table, table_pools[segment.table], id,
                        lesser(id + host::kLookupTaskItems, end)});
    }
  }
  const auto by_table = [](const auto& a, const auto& b) { return a.table < b.table; };
  if (!std::is_sorted(pieces.begin(), pieces.end(), by_table)) {
    std::stable_sort(pieces.begin(), pieces.end(), by_table);
  }
  return pieces;
}

template <class Index>
bool find_rows(const Table table, const Index* indices, int64_t count, int64_t* rows) {
  if (table.rows == kHashed) {
    std::copy_n(indices, count, rows);
    return false;
  }
  bool has_bad_index = false;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t index = indices[i];
    rows[i] = table.row_of(index);
    has_bad_index |= table.is_bad(index);
  }
  return has_bad_index;
}

// A piece has at most kLookupTaskItems ids.
void replace_by_slots(const IdIndex& index, int64_t* __restrict rows, int64_t count,
                      Findings& findings) {
  uint64_t hashes[host::kLookupTaskItems + kAhead];
  uint64_t fingerprint = 0;
  for (int64_t i = 0; i < count; ++i) fingerprint += hashes[i] = IdIndex::hash(rows[i]);
  std::fill_n(hashes + count, kAhead, 0);
  for (int64_t i = 0; i < kAhead; ++i) index.prefetch_hash(hashes[i]);
  int64_t padding = 0;
  int64_t misses = 0;
  for (int64_t i = 0; i < count; ++i) {
    index.prefetch_hash(hashes[i + kAhead]);
    if (__builtin_expect(rows[i] == kNoRow, false)) {
      ++padding;
      continue;
    }
    rows[i] = index.find(rows[i], hashes[i]);
    if (rows[i] == IdIndex::kNone) {
      rows[i] = kMissing;
      ++misses;
    }
  }
  findings.lookups = count - padding;
  findings.misses = misses;
  findings.fingerprint = fingerprint;
}

// Numbers the distinct missing ids. For now the index and the lease both have that number, flipped.
template <class Index>
void number_missing(const Table table, const Index* ids, int64_t* slots, IdIndex& index,
                    MissingRows& missing) {
  int64_t positions[host::kLookupTaskItems];
  for (const Lease::Piece& piece : missing.pieces) {
    int64_t count = 0;
    for (int64_t i = piece.begin; count < piece.misses; ++i) {
      positions[count] = i;
      count += slots[i] == kMissing ? 1 : 0;
    }
    for (int64_t n = 0; n < lesser(kAhead, count); ++n) index.prefetch(ids[positions[n]]);
    for (int64_t n = 0; n < count; ++n) {
      if (n + kAhead < count) index.prefetch(ids[positions[n + kAhead]]);
      const int64_t i = positions[n];
      const int64_t id = table.repaired(ids[i]);
      int32_t number = index.find(id);
      if (number == IdIndex::kNone) {
        number = static_cast<int32_t>(flip(static_cast<int64_t>(missing.ids.size())));
        missing.ids.push_back(id);
        missing.entries.push_back(index.insert(id, number));
      }
      slots[i] = number;
    }
  }
}

}  // namespace

std::vector<int64_t> count_by_pool(const std::vector<MissingRows>& missing, size_t pools) {
  std::vector<int64_t> counts(pools);
  for (const MissingRows& rows : missing)
    counts[rows.pool] += static_cast<int64_t>(rows.ids.size());
  return counts;
}

SlotMap::SlotMap(TablePools tables, size_t pools)
    : table_pools_(std::move(tables.pools)), indexes_(table_pools_.size()), pools_(pools) {
  for (const int64_t rows : tables.rows) batch_.tables.emplace_back().rows = rows;
}

Keys SlotMap::keys_in(int32_t pool, const Slots& slots) const {
  Keys keys;
  for (const int32_t slot : slots) keys.add(pools_[pool].tables[slot], pools_[pool].ids[slot]);
  return keys;
}

Slots SlotMap::find(int32_t table, const std::vector<int64_t>& ids) const {
  Slots slots;
  for (const int64_t id : ids) {
    const int32_t slot = indexes_[table].find(id);
    if (slot != IdIndex::kNone) slots.push_back(slot);
  }
  std::sort(slots.begin(), slots.end());
  slots.erase(std::unique(slots.begin(), slots.end()), slots.end());
  return slots;
}

std::shared_ptr<Lease> SlotMap::find(const Request& request, Runtime& runtime) {
  for (const int32_t table : request.feature_tables) {
    require(static_cast<size_t>(table) < batch_.tables.size(), "there is no table ", table);
  }
  batch_.ids = {request.indices, request.offsets};
  batch_.segments = segments_of_ids(batch_, request.feature_tables, request.batch_sizes);
  host::Scratch repaired_offsets;
  const host::CheckedBatch checked(batch_, repaired_offsets);
  auto lease = std::make_shared<Lease>();
  lease->size = request.indices.size;
  lease->indices.reset(new int64_t[lease->size]);  // NOLINT(modernize-make-unique): it would zero
  lease->team = checked.team(runtime);
  int64_t* results = lease->indices.get();
  std::fill(results, results + checked.offsets[0], kNoRow);
  std::fill(results + checked.offsets[batch_.ids.bags()], results + lease->size, kNoRow);

  std::vector<Lease::Piece> pieces = cut_into_pieces(checked, table_pools_);
  std::vector<Findings> findings(pieces.size());
  lease->team.for_each(static_cast<int64_t>(pieces.size()), [&](int64_t task, int /*worker*/) {
    const Lease::Piece& piece = pieces[task];
    const int64_t count = piece.end - piece.begin;
    int64_t* rows = results + piece.begin;
    findings[task].has_bad_index = request.indices.visit([&](const auto* indices) {
      return find_rows(batch_.tables[piece.table], indices + piece.begin, count, rows);
    });
    if (piece.pool != kNotCached)
      replace_by_slots(indexes_[piece.table], rows, count, findings[task]);
  });

  bool has_faults = checked.has_bad_offsets;
  for (size_t task = 0; task < pieces.size(); ++task) {
    has_faults |= findings[task].has_bad_index;
    lease->lookups += findings[task].lookups;
    lease->misses += pieces[task].misses = findings[task].misses;
    lease->fingerprint += findings[task].fingerprint;
    if (pieces[task].pool != kNotCached) lease->pieces.push_back(pieces[task]);
  }
  if (has_faults) lease->faults = checked.find_faults(request.bounds);
  return lease;
}

// All memory is reserved first, so that nothing can fail once the indexes have begun to change.
std::vector<MissingRows> SlotMap::list_missing(Lease& lease, const Request& request) {
  std::vector<MissingRows> missing;
  std::vector<int64_t> most(pools_.size());
  for (const Lease::Pieces& pieces : lease.by_table()) {
    int64_t misses = 0;
    for (const Lease::Piece& piece : pieces) misses += piece.misses;
    if (misses == 0) continue;
    missing.push_back({pieces, pieces.table(), pool_of(pieces.table()), {}, {}, {}});
    missing.back().ids.reserve(misses);
    missing.back().slots.reserve(misses);
    missing.back().entries.reserve(misses);
    indexes_[pieces.table()].reserve(misses);
    most[missing.back().pool] += misses;
  }
  for (size_t pool = 0; pool < pools_.size(); ++pool) pools_[pool].reserve(most[pool]);

  lease.team.for_each(static_cast<int64_t>(missing.size()), [&](int64_t task, int /*worker*/) {
    MissingRows rows = std::move(missing[task]);  // away from the cache lines of other threads
    request.indices.visit([&](const auto* ids) {
      number_missing(batch_.tables[rows.table], ids, lease.indices.get(), indexes_[rows.table],
                     rows);
    });
    missing[task] = std::move(rows);
  });
  return missing;
}

void SlotMap::forget(const std::vector<MissingRows>& missing) {
  for (const MissingRows& rows : missing) {
    for (const int64_t id : rows.ids) indexes_[rows.table].erase(id);
  }
}

void SlotMap::place(Lease& lease, std::vector<MissingRows>& missing) {
  for (MissingRows& rows : missing) pools_[rows.pool].take(rows.ids.size(), rows.slots);
  lease.team.for_each(static_cast<int64_t>(missing.size()), [&](int64_t task, int /*worker*/) {
    const MissingRows& rows = missing[task];
    for (size_t i = 0; i < rows.ids.size(); ++i) {
      host::prefetch(rows.entries[lesser<size_t>(i + kAhead, rows.ids.size() - 1)]);
      *rows.entries[i] = rows.slots[i];
      pools_[rows.pool].tables[rows.slots[i]] = rows.table;
      pools_[rows.pool].ids[rows.slots[i]] = rows.ids[i];
    }
    for (const Lease::Piece& piece : rows.pieces) {
      for (int64_t i = piece.begin; piece.misses > 0 && i < piece.end; ++i) {
        int64_t& slot = lease.indices[i];
        if (slot < kNoRow) slot = rows.slots[flip(slot)];
      }
    }
  });
}

int32_t SlotMap::insert(int32_t table, int64_t id) {
  Pool& pool = pools_[pool_of(table)];
  pool.reserve(1);
  indexes_[table].reserve(1);
  const int32_t slot = pool.take();
  pool.tables[slot] = table;
  pool.ids[slot] = id;
  indexes_[table].insert(id, slot);
  return slot;
}

// Untouched pages cost nothing, so `free` is ready for every slot.
void SlotMap::Pool::reserve(int64_t more) {
  const auto needed = static_cast<size_t>(rows() + more);
  if (needed <= free.capacity()) return;
  tables.reserve(2 * needed);
  ids.reserve(2 * needed);
  free.reserve(2 * needed);
}

int32_t SlotMap::Pool::take() {
  if (free.empty()) {
    tables.emplace_back();
    ids.emplace_back();
    return static_cast<int32_t>(ids.size() - 1);
  }
  const int32_t slot = free.back();
  free.pop_back();
  return slot;
}

void SlotMap::Pool::take(size_t count, Slots& slots) {
  const size_t reused = lesser(count, free.size());
  slots.resize(count);
  const auto fresh = std::copy_n(free.rbegin(), reused, slots.begin());
  std::iota(fresh, slots.end(), static_cast<int32_t>(ids.size()));
  free.resize(free.size() - reused);
  ids.resize(ids.size() + count - reused);
  tables.resize(ids.size());
}

// Each thread takes some of the tables, since an index has one writer.
void SlotMap::erase(int32_t pool, const Slots& slots, const host::Team& team) {
  Pool& own = pools_[pool];
  const int shares = slots.size() < host::kLookupTaskItems ? 1 : team.size();
  team.for_each(shares, [&](int64_t share, int /*worker*/) {
    // Slots that were taken together are mostly freed together, so they come in runs of one table.
    for (size_t begin = 0, end = 0; begin < slots.size(); begin = end) {
      const int32_t table = own.tables[slots[begin]];
      while (end < slots.size() && own.tables[slots[end]] == table) ++end;
      if (table % shares != share) continue;
      IdIndex& index = indexes_[table];
      for (size_t i = begin; i < lesser(begin + kAhead, end); ++i)
        index.prefetch(own.ids[slots[i]]);
      for (size_t i = begin; i < end; ++i) {
        if (i + kAhead < end) index.prefetch(own.ids[slots[i + kAhead]]);
        index.erase(own.ids[slots[i]]);
      }
    }
  });
  // Backwards, so that they are taken again in their order, which the hardware prefetches best.
  for (auto slot = slots.rbegin(); slot != slots.rend(); ++slot) {
    own.tables[*slot] = kNoTable;
    own.free.push_back(*slot);
  }
}

void SlotMap::clear() {
  indexes_ = std::vector<IdIndex>(indexes_.size());
  pools_ = std::vector<Pool>(pools_.size());
}

}  // namespace tbe::cache
