// The calls that read a batch's ids but no rows.
#include "calls.cuh"
#include "device_algorithms.cuh"
#include "device_batch.cuh"
#include "for_each_id.cuh"

namespace tbe::cuda {
namespace {

__global__ void __launch_bounds__(kBlockThreads)
    repair_indices(const BatchView batch, FaultTally* tally, int64_t* repaired) {
  for_each_span_of_ids(batch, [&](const IdSpan& span) {
    span.for_each_id(batch, tally,
                     [&](unsigned position, int64_t row) { repaired[position] = row; });
  });
}

__global__ void __launch_bounds__(kBlockThreads)
    report_faults(const BatchView batch, const FaultReport report) {
  report.send(batch);
}

// A thread per id. Its key is its shard or, if it is in no bag, the number after the last shard.
__global__ void __launch_bounds__(kBlockThreads)
    count_buckets(const BatchView batch, const RowSharding sharding, uint32_t* keys,
                  uint32_t* positions, int64_t* lengths) {
  const int64_t position = thread_index();
  if (position >= batch.ids.indices.size) return;
  positions[position] = static_cast<uint32_t>(position);
  keys[position] = sharding.shards;
  if (!batch.is_in_a_bag(position)) return;
  const Segment& segment = batch.segment_of_id(position);
  const Table& table = batch.tables[segment.table];
  const int32_t shard = sharding.shard_of(table, table.row_of(batch.ids.indices[position]));
  keys[position] = shard;
  int64_t* length = lengths + shard * batch.ids.bags() + batch.bag_of_id(segment, position);
  atomicAdd(reinterpret_cast<unsigned long long*>(length), 1ULL);
}

// A thread per place, after the keys and positions have been sorted.
__global__ void __launch_bounds__(kBlockThreads)
    fill_buckets(const BatchView batch, const RowSharding sharding, const uint32_t* keys,
                 const uint32_t* positions, const Buckets result) {
  const int64_t place = thread_index();
  if (place >= batch.ids.indices.size) return;
  const int64_t position = positions[place];
  result.places[position] = place;
  result.ids[place] = kPaddingIndex;
  if (!batch.is_in_a_bag(position)) return;
  const Table& table = batch.tables[batch.segment_of_id(position).table];
  result.ids[place] =
      sharding.local_id(table, table.row_of(batch.ids.indices[position]), keys[place]);
}

}  // namespace

Faults repair(const Stream& stream, const Batch& batch, bool reports_faults,
              const RepairedIds& result) {
  Scratch scratch;
  DeviceBatch on_device(batch, scratch);
  FaultTally* tally = nullptr;
  if (reports_faults) scratch.upload(std::vector<FaultTally>(1), &tally);
  scratch.allocate(stream);
  on_device.send(stream, scratch, tally);

  const BatchView& view = on_device.view();
  stream.copy(result.offsets, view.offsets, view.ids.offsets.size);
  static_assert(kPaddingIndex == -1, "ids in no bag become padding by having all bits set");
  stream.fill_bytes(result.indices, 0xff, view.ids.indices.size);
  stream.launch(repair_indices, threads_for_ids(view), {}, view, tally, result.indices);
  if (!reports_faults) return {};
  stream.launch(report_faults, 1, {}, view, FaultReport{tally});
  const FaultTally found = stream.read(tally, "reporting bad ids");
  return {static_cast<int64_t>(found.count), found.first};
}

void bucketize(const Stream& stream, const Batch& batch, const RowSharding& sharding,
               const Buckets& result) {
  stream.fill_bytes(result.lengths, 0, sharding.shards * batch.ids.bags());
  const int64_t size = batch.ids.indices.size;
  if (size == 0) return;

  Scratch scratch;
  DeviceBatch on_device(batch, scratch);
  uint32_t* keys[2] = {};
  uint32_t* positions[2] = {};
  char* sort_storage = nullptr;
  size_t sort_bytes = 0;
  const auto sort = [&] {
    void* const untyped_keys[] = {keys[0], keys[1]};
    return sort_pairs<uint32_t>(stream.handle(), sort_storage, sort_bytes, size,
                                bit_width(sharding.shards), untyped_keys, positions);
  };
  sort();  // without storage, so it only sets the size of that
  scratch.reserve(static_cast<int64_t>(sort_bytes), &sort_storage);
  for (uint32_t** array : {&keys[0], &keys[1], &positions[0], &positions[1]}) {
    scratch.reserve(size, array);
  }
  scratch.allocate(stream);
  on_device.send(stream, scratch);

  const BatchView& view = on_device.view();
  stream.launch(count_buckets, size, {}, view, sharding, keys[0], positions[0], result.lengths);
  const int sorted = sort();
  stream.launch(fill_buckets, size, {}, view, sharding, keys[sorted], positions[sorted], result);
}

}  // namespace tbe::cuda
