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

// The ids that no layer so far has, and their positions among the task's.
struct Wanted {
  int64_t* ids;
  int64_t* positions;
  int64_t count = 0;
};

// A probe reads an entry and then the id that it points to, so each is asked for in its turn.
void prefetch_probes(const RowLayer& layer, const Wanted& wanted, int64_t i) {
  if (i + 2 * kProbesAhead < wanted.count) {
    const uint64_t far = RowIndex::hash(wanted.ids[i + 2 * kProbesAhead]);
    host::prefetch(layer.entries + layer.index.home(far));
  }
  if (0 <= i + kProbesAhead && i + kProbesAhead < wanted.count) {
    const uint64_t near = RowIndex::hash(wanted.ids[i + kProbesAhead]);
    const int64_t position = layer.index.position(near, layer.entries[layer.index.home(near)]);
    host::prefetch(layer.ids + lesser(position, layer.id_count));
  }
}

// Sets the rows of the wanted ids that the layer has, or has deleted, and keeps the others.
template <class Read>
void find_in_layer(const RowLayer layer, int stride, Wanted& wanted, const void** rows,
                   Read&& read) {
  int64_t kept = 0;
  for (int64_t i = -2 * kProbesAhead; i < wanted.count; ++i) {
    if (layer.ids != nullptr) prefetch_probes(layer, wanted, i);
    if (i < 0) continue;
    const int64_t found = layer.find(wanted.ids[i], read);
    if (found != kNoRow) {
      rows[wanted.positions[i]] = layer.row(found, stride);
      continue;
    }
    wanted.ids[kept] = wanted.ids[i];
    wanted.positions[kept++] = wanted.positions[i];
  }
  wanted.count = kept;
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
  const auto in_array = [&](const auto* ids) {
    return find_in_array(*layer, stride, ids, count, rows);
  };
  if (!is_array || !indices.visit(in_array)) {
    Wanted wanted = {ids_.get<int64_t>(count), positions_.get<int64_t>(count)};
    for (int64_t i = 0; i < count; ++i) {
      result.saw_bad_index |= table.is_bad(indices[i]);
      rows[i] = nullptr;
      if (!table.has_row_for(indices[i])) continue;
      wanted.ids[wanted.count] = table.repaired(indices[i]);
      wanted.positions[wanted.count++] = i;
    }
    for (; layer != end; ++layer) {
      find_in_layer(*layer, stride, wanted, rows, [checker](const auto* value) {
        if (checker != nullptr) checker->check(value, 1);  // no aligned value spans two blocks
      });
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
