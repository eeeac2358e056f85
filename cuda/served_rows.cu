#include "served_rows.cuh"

#include "core/batch_view.h"

namespace tbe::cuda {
namespace {

// A thread per id. It probes the layers of the id's table, from the newest down.
__global__ void __launch_bounds__(kBlockThreads)
    find_addresses(const BatchView batch, const ServedRowFinder::Arrays arrays) {
  const int64_t position = thread_index();
  if (position >= batch.ids.indices.size || !batch.is_in_a_bag(position)) return;
  const int32_t index = batch.segment_of_id(position).table;
  const Table& table = batch.tables[index];
  const ServedTable& served = arrays.tables[index];
  const int64_t id = table.row_of(batch.ids.indices[position]);
  const char* row = nullptr;
  for (int32_t layer = served.first_layer; id != kNoRow && layer < served.end_layer; ++layer) {
    const int64_t found = arrays.layers[layer].find(id, [](const void* /*value*/) {});
    if (found == kNoRow) continue;
    row = arrays.layers[layer].row(found, table.weights.stride);
    break;
  }
  if (row == nullptr && id != kNoRow && served.first_rows.exist) {
    char* drawn = arrays.drawn_rows + position * arrays.drawn_stride;
    served.first_rows.draw(id, table, drawn);
    row = drawn;
  }
  arrays.rows[position] = row;
}

}  // namespace

ServedRowFinder::ServedRowFinder(const Batch& batch, Scratch& scratch) {
  if (batch.served == nullptr) return;
  require(batch.served->checker == nullptr, "on CUDA, served tables must have been checked whole");
  for (size_t table = 0; table < batch.tables.size(); ++table) {
    if (!batch.served->tables[table].first_rows.exist) continue;
    arrays_.drawn_stride =
        greater(arrays_.drawn_stride, round_up(batch.tables[table].weights.stride, 4));
  }
  scratch.upload(batch.served->tables, &arrays_.tables);
  scratch.upload(batch.served->layers, &arrays_.layers);
  scratch.reserve(batch.ids.indices.size, &arrays_.rows);
  scratch.reserve(batch.ids.indices.size * arrays_.drawn_stride, &arrays_.drawn_rows);
}

const char* const* ServedRowFinder::launch(const Stream& stream, const BatchView& view) const {
  if (arrays_.tables != nullptr)
    stream.launch(find_addresses, view.ids.indices.size, {}, view, arrays_);
  return arrays_.rows;
}

}  // namespace tbe::cuda
