#include "cache/slot_map.h"

#include <algorithm>

#include "host/checked_batch.h"

namespace tbe::cache {
namespace {

using host::IdIndex;

struct Findings {
  int64_t lookups = 0;
  uint64_t fingerprint = 0;
  bool has_misses = false;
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
  return pieces;
}

template <class Index>
bool find_rows(const Table table, const Index* indices, int64_t count, int64_t* rows) {
  bool has_bad_index = false;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t index = indices[i];
    rows[i] = table.row_of(index);
    has_bad_index |= table.is_bad(index);
  }
  return has_bad_index;
}

void replace_by_slots(const IdIndex& index, int64_t* rows, int64_t count, Findings& findings) {
  constexpr int64_t kAhead = 32;
  Findings found = findings;
  for (int64_t i = 0; i < lesser(kAhead, count); ++i) index.prefetch(rows[i]);
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) index.prefetch(rows[i + kAhead]);
    const int64_t id = rows[i];
    if (id == kNoRow) continue;
    const int32_t slot = index.find(id);
    rows[i] = slot == IdIndex::kNone ? Lease::flip(id) : slot;
    found.has_misses |= slot == IdIndex::kNone;
    found.fingerprint += IdIndex::hash(id);
    ++found.lookups;
  }
  findings = found;
}

}  // namespace

// Reserved in full, so that taking and releasing slots cannot fail. Untouched pages cost nothing.
SlotMap::SlotMap(std::vector<int32_t> table_pools, const std::vector<int64_t>& limits)
    : table_pools_(std::move(table_pools)), indexes_(table_pools_.size()), pools_(limits.size()) {
  for (size_t pool = 0; pool < limits.size(); ++pool) {
    pools_[pool].tables.reserve(limits[pool]);
    pools_[pool].ids.reserve(limits[pool]);
    pools_[pool].free.reserve(limits[pool]);
  }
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

std::shared_ptr<Lease> SlotMap::find(const Batch& batch, BoundsMode bounds,
                                     Runtime& runtime) const {
  host::Scratch repaired_offsets;
  const host::CheckedBatch checked(batch, repaired_offsets);
  auto lease = std::make_shared<Lease>();
  lease->size = batch.ids.indices.size;
  lease->indices.reset(new int64_t[lease->size]);  // NOLINT(modernize-make-unique): it would zero
  lease->team = checked.team(runtime);
  int64_t* results = lease->indices.get();
  std::fill(results, results + checked.offsets[0], kNoRow);
  std::fill(results + checked.offsets[batch.ids.bags()], results + lease->size, kNoRow);

  std::vector<Lease::Piece> pieces = cut_into_pieces(checked, table_pools_);
  std::vector<Findings> findings(pieces.size());
  lease->team.for_each(static_cast<int64_t>(pieces.size()), [&](int64_t task, int /*worker*/) {
    const Lease::Piece& piece = pieces[task];
    const int64_t count = piece.end - piece.begin;
    int64_t* rows = results + piece.begin;
    findings[task].has_bad_index = batch.ids.indices.visit([&](const auto* indices) {
      return find_rows(batch.tables[piece.table], indices + piece.begin, count, rows);
    });
    if (piece.pool != kNotCached)
      replace_by_slots(indexes_[piece.table], rows, count, findings[task]);
  });

  bool has_faults = checked.has_bad_offsets;
  for (size_t task = 0; task < pieces.size(); ++task) {
    has_faults |= findings[task].has_bad_index;
    lease->lookups += findings[task].lookups;
    lease->fingerprint += findings[task].fingerprint;
    pieces[task].has_misses = findings[task].has_misses;
    if (pieces[task].pool != kNotCached) lease->pieces.push_back(pieces[task]);
  }
  if (has_faults) lease->faults = checked.find_faults(bounds);
  return lease;
}

// Gives each distinct missing row a number within its pool. For now the index and the lease both
// have that number, flipped.
void SlotMap::list_missing(Lease& lease, std::vector<Keys>& missing) {
  for (const Lease::Piece& piece : lease.pieces) {
    if (!piece.has_misses) continue;
    IdIndex& index = indexes_[piece.table];
    Keys& keys = missing[piece.pool];
    for (int64_t i = piece.begin; i < piece.end; ++i) {
      if (lease.indices[i] >= kNoRow) continue;
      const int64_t id = Lease::flip(lease.indices[i]);
      int32_t number = index.find(id);
      if (number == IdIndex::kNone) {
        number = static_cast<int32_t>(Lease::flip(static_cast<int64_t>(keys.size())));
        keys.add(piece.table, id);
        index.insert(id, number);
      }
      lease.indices[i] = number;
    }
  }
}

void SlotMap::forget(const std::vector<Keys>& missing) {
  for (const Keys& keys : missing) {
    for (size_t i = 0; i < keys.ids.size(); ++i) {
      IdIndex& index = indexes_[keys.tables[i]];
      if (index.find(keys.ids[i]) != IdIndex::kNone) index.erase(keys.ids[i]);
    }
  }
}

std::vector<Slots> SlotMap::place(Lease& lease, const std::vector<Keys>& missing) {
  std::vector<Slots> slots(pools_.size());
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    const Keys& keys = missing[pool];
    for (size_t i = 0; i < keys.size(); ++i) {
      slots[pool].push_back(pools_[pool].take(keys.tables[i], keys.ids[i]));
      indexes_[keys.tables[i]].assign(keys.ids[i], slots[pool].back());
    }
  }
  for (const Lease::Piece& piece : lease.pieces) {
    for (int64_t i = piece.begin; piece.has_misses && i < piece.end; ++i) {
      int64_t& slot = lease.indices[i];
      if (slot < kNoRow) slot = slots[piece.pool][Lease::flip(slot)];
    }
  }
  return slots;
}

int32_t SlotMap::Pool::take(int32_t table, int64_t id) {
  if (free.empty()) {
    free.push_back(static_cast<int32_t>(ids.size()));
    tables.emplace_back();
    ids.emplace_back();
  }
  const int32_t slot = free.back();
  free.pop_back();
  tables[slot] = table;
  ids[slot] = id;
  return slot;
}

void SlotMap::erase(int32_t pool, const Slots& slots) {
  constexpr size_t kAhead = 16;
  auto& [tables, ids, free] = pools_[pool];
  for (size_t i = 0; i < slots.size(); ++i) {
    const int32_t later = slots[lesser(i + kAhead, slots.size() - 1)];
    indexes_[tables[later]].prefetch(ids[later]);
    indexes_[tables[slots[i]]].erase(ids[slots[i]]);
    free.push_back(slots[i]);
  }
}

void SlotMap::clear() {
  indexes_ = std::vector<IdIndex>(indexes_.size());
  for (auto& [tables, ids, free] : pools_) {
    tables.clear();
    ids.clear();
    free.clear();
  }
}

}  // namespace tbe::cache
