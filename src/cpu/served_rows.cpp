#include "cpu/served_rows.h"

#include "cpu/tuning.h"
#include "serving/checksums.h"

namespace tbe::cpu {
namespace {

// The usual table has one layer, with a row for every id. Returns false at an id outside it.
template <class Index>
__attribute__((noinline)) bool find_in_array(const RowLayer layer, int64_t stride, const Index* ids,
                                             int64_t count, const void** rows) {
  for (int64_t i = 0; i < count; ++i) {
    const int64_t id = ids[i];
    if (static_cast<uint64_t>(id) >= static_cast<uint64_t>(layer.row_count)) return false;
    rows[i] = layer.rows + id * stride;
  }
  return true;
}

// An id that no layer so far has.
struct Wanted {
  int64_t id;
  uint64_t hash;
  int64_t place;     // among the task's ids
  int64_t position;  // in the layer at hand
};

// Entries of an index that are tested at once. Few probes are longer.
constexpr int kWindow = 8;
constexpr int64_t kUndecided = -2;

// The position that the first entry with this hash has, or kNoRow if an empty one comes before it.
// It has no branch, which could not be predicted.
TBE_INLINE int64_t first_candidate(const RowLayer& layer, uint64_t hash, const uint32_t* window) {
  using Four = uint32_t __attribute__((vector_size(16)));
  const uint32_t tag = layer.index.entry(hash, -1);
  const auto stops_among = [&](const uint32_t* first, Four flags) TBE_LAMBDA {
    Four entries;
    memcpy(&entries, first, sizeof entries);
    return bit_cast<Four>((entries == 0) | ((entries & ~layer.index.position_mask) == tag)) & flags;
  };
  Four each =
      stops_among(window, Four{1, 2, 4, 8}) | stops_among(window + 4, Four{16, 32, 64, 128});
  each |= __builtin_shufflevector(each, each, 2, 3, 0, 1);
  const uint32_t stops = each[0] | each[1];
  if (stops == 0) return kUndecided;
  const uint32_t entry = window[__builtin_ctz(stops)];
  return lesser<int64_t>(entry & layer.index.position_mask, layer.id_count) - 1;
}

// Sets each one's position, as RowLayer::find would. A probe reads an entry and then the id that it
// points to, so one pass asks for the entries and another for the ids.
void probe(const RowLayer layer, Wanted* wanted, int64_t count, serving::BlockChecker* checker) {
  const auto read = [checker](const auto* values, int size = 1) TBE_LAMBDA {
    if (checker != nullptr) checker->check(values, size * sizeof *values);
  };
  for (int64_t i = -kProbesAhead; i < count; ++i) {
    const uint64_t later = layer.index.home(wanted[lesser(i + kProbesAhead, count - 1)].hash);
    host::prefetch_bytes<kWindow * sizeof(uint32_t)>(layer.entries + later, false);
    if (i < 0) continue;
    const uint64_t home = layer.index.home(wanted[i].hash);
    wanted[i].position = kUndecided;
    if (home + kWindow > layer.index.size) continue;
    read(layer.entries + home, kWindow);
    wanted[i].position = first_candidate(layer, wanted[i].hash, layer.entries + home);
    host::prefetch(layer.ids + greater<int64_t>(wanted[i].position, 0));
  }
  for (Wanted* each = wanted; each != wanted + count; ++each) {
    const int64_t* candidate = layer.ids + greater<int64_t>(each->position, 0);
    read(candidate);
    const int is_other_id =
        static_cast<int>(each->position >= 0) & static_cast<int>(*candidate != each->id);
    if (is_other_id != 0 || each->position == kUndecided)
      each->position = layer.find(each->id, read);
  }
}

// Sets the rows of the ids that the layer has, or has deleted. Keeps the others, and counts them.
int64_t find_in_layer(const RowLayer layer, int stride, Wanted* wanted, int64_t count,
                      serving::BlockChecker* checker, const void** rows) {
  if (layer.ids != nullptr) probe(layer, wanted, count, checker);
  int64_t kept = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Wanted each = wanted[i];
    const int64_t position =
        layer.ids != nullptr ? each.position : layer.find(each.id, [](const void* /*value*/) {});
    rows[each.place] = layer.row(position, stride);
    wanted[kept] = each;
    kept += position == kNoRow ? 1 : 0;
  }
  return kept;
}

}  // namespace

ServedRowFinder::Result ServedRowFinder::find(const ServedTables& served, int32_t table_index,
                                              const Table& table, const IntArray& indices,
                                              const void* zeros, const void** rows) {
  const ServedTable& own = served.tables[table_index];
  const RowLayer* layer = served.layers.data() + own.first_layer;
  const RowLayer* end = served.layers.data() + own.end_layer;
  serving::BlockChecker* checker = served.checker;
  const int stride = table.weights.stride;
  const int64_t count = indices.size;
  Result result;

  const bool is_array = end - layer == 1 && layer->ids == nullptr && layer->row_count == table.rows;
  bool is_done = false;
  indices.visit([&](const auto* ids) {
    is_done = is_array && find_in_array(*layer, stride, ids, count, rows);
  });
  if (!is_done) {
    auto* wanted = wanted_.get<Wanted>(count);
    int64_t left = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t id = table.row_of(indices[i]);
      result.saw_bad_index |= table.is_bad(indices[i]);
      rows[i] = nullptr;
      if (id != kNoRow) wanted[left++] = {id, RowIndex::hash(id), i, kNoRow};
    }
    for (; layer != end && left > 0; ++layer) {
      left =
          find_in_layer(*layer, stride, wanted, left, layer + 1 == end ? checker : nullptr, rows);
    }
    char* drawn =
        drawn_rows_.get<char>(own.first_rows.exist ? count * stride + kBytesReadPastRows : 0);
    for (int64_t i = 0; i < count; ++i) {
      if (rows[i] != nullptr) continue;
      if (own.first_rows.exist && table.has_row_for(indices[i])) {
        own.first_rows.draw(table.repaired(indices[i]), table, drawn + i * stride);
        rows[i] = drawn + i * stride;
      } else {
        rows[i] = zeros;
        result.has_all_rows = false;
      }
    }
  }
  if (checker != nullptr && own.end_layer > own.first_layer) {
    const RowLayer& oldest = end[-1];
    checker->check_each(rows, count, stride,
                        {oldest.rows, static_cast<size_t>(oldest.row_count * stride)});
  }
  return result;
}

}  // namespace tbe::cpu
