#include "store/hold.h"

#include "cpu/tuning.h"

namespace tbe::store {
namespace {

struct Findings {
  int64_t lookups = 0;
  uint64_t fingerprint = 0;
  bool has_misses = false;
  bool has_bad_index = false;
};

std::vector<Hold::Piece> cut_into_pieces(const BatchView& batch,
                                         const std::vector<int32_t>& table_pools) {
  std::vector<Hold::Piece> pieces;
  for (int64_t index = 0; index < batch.segment_count; ++index) {
    const Segment& segment = batch.segments[index];
    const int64_t end = batch.offsets[segment.end_bag];
    for (int64_t id = batch.offsets[segment.first_bag]; id < end; id += cpu::kLookupTaskItems) {
      pieces.push_back(
          {segment.table, table_pools[segment.table], id, lesser(id + cpu::kLookupTaskItems, end)});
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
    rows[i] = slot == IdIndex::kNone ? Hold::flip(id) : slot;
    found.has_misses |= slot == IdIndex::kNone;
    found.fingerprint += IdIndex::hash(id);
    ++found.lookups;
  }
  findings = found;
}

}  // namespace

std::shared_ptr<Hold> find_slots(const Batch& batch, const std::vector<int32_t>& table_pools,
                                 const std::vector<IdIndex>& indexes, BoundsMode bounds,
                                 Runtime& runtime) {
  cpu::Scratch repaired_offsets;
  const cpu::CheckedBatch checked(batch, repaired_offsets);
  auto hold = std::make_shared<Hold>();
  hold->size = batch.ids.indices.size;
  hold->indices.reset(new int64_t[hold->size]);  // NOLINT(modernize-make-unique): it would zero
  hold->team = checked.team(runtime);
  int64_t* results = hold->indices.get();
  std::fill(results, results + checked.offsets[0], kNoRow);
  std::fill(results + checked.offsets[batch.ids.bags()], results + hold->size, kNoRow);

  std::vector<Hold::Piece> pieces = cut_into_pieces(checked, table_pools);
  std::vector<Findings> findings(pieces.size());
  hold->team.for_each(static_cast<int64_t>(pieces.size()), [&](int64_t task, int /*worker*/) {
    const Hold::Piece& piece = pieces[task];
    const int64_t count = piece.end - piece.begin;
    int64_t* rows = results + piece.begin;
    findings[task].has_bad_index = batch.ids.indices.visit([&](const auto* indices) {
      return find_rows(batch.tables[piece.table], indices + piece.begin, count, rows);
    });
    if (piece.pool != kNotCached)
      replace_by_slots(indexes[piece.table], rows, count, findings[task]);
  });

  bool has_faults = checked.has_bad_offsets;
  for (size_t task = 0; task < pieces.size(); ++task) {
    has_faults |= findings[task].has_bad_index;
    hold->lookups += findings[task].lookups;
    hold->fingerprint += findings[task].fingerprint;
    pieces[task].has_misses = findings[task].has_misses;
    if (pieces[task].pool != kNotCached) hold->pieces.push_back(pieces[task]);
  }
  if (has_faults) hold->faults = checked.find_faults(bounds);
  return hold;
}

}  // namespace tbe::store
