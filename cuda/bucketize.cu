// A stable sort of the ids by bucket, and a scan that numbers the parts. Nothing waits for the
// device: the caller reads the sizes along with those of the other ranks.
#include "calls.cuh"
#include "device_algorithms.cuh"
#include "device_batch.cuh"

namespace tbe::cuda {
namespace {

// By position in the batch until they are sorted, and then by place in the buckets.
struct SortedIds {
  uint32_t* keys;  // an id's bucket or, if it is in no bag, the number of buckets
  uint32_t* positions;
  int32_t* output_rows;  // stays by position
  int32_t* parts_so_far;
  uint32_t buckets;
  uint32_t size;

  // 1 if a part starts at that place. The scan adds these up.
  __host__ __device__ __forceinline__ int32_t operator()(int64_t place) const {
    if (place == 0 || keys[place] != keys[place - 1]) return 1;
    return output_rows[positions[place]] != output_rows[positions[place - 1]] ? 1 : 0;
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t first_place_of(uint32_t bucket) const {
    return last_not_above(size + 1, bucket,
                          [&](uint32_t place) { return place == 0 ? 0 : keys[place - 1] + 1; });
  }

  [[nodiscard]] __device__ __forceinline__ int32_t parts_before(uint32_t place) const {
    return place == 0 ? 0 : parts_so_far[place - 1];
  }
};

struct Sum {
  __host__ __device__ __forceinline__ int32_t operator()(int32_t a, int32_t b) const {
    return a + b;
  }
};

// A thread per id.
__global__ void __launch_bounds__(kBlockThreads)
    find_buckets(const BatchView batch, const FeatureSharding* features, const SortedIds ids,
                 const RowSet set, int64_t* distinct_rows, FaultTally* tally) {
  const int64_t position = thread_index();
  if (position >= ids.size) return;
  ids.positions[position] = static_cast<uint32_t>(position);
  ids.keys[position] = ids.buckets;
  ids.output_rows[position] = 0;
  if (!batch.is_in_a_bag(position)) return;
  const Segment& segment = batch.segment_of_id(position);
  const FeatureSharding feature = features[segment.feature];
  const Table& table = batch.tables[segment.table];
  const int64_t index = batch.ids.indices[position];
  if (table.is_bad(index)) count_fault(tally, batch.ids.offsets.size + position);
  const int64_t row = table.row_of(index);
  ids.keys[position] = feature.first_bucket + feature.rows.shard_of(table, row);
  ids.output_rows[position] =
      static_cast<int32_t>(feature.pooling == Pooling::kSequence
                               ? position - batch.offsets[segment.first_bag]
                               : batch.bag_of_id(segment, position) - segment.first_bag);
  if (feature.replica == kNotReplicated || row == kNoRow) return;
  const auto claim = [](RowSet::Slot* slot, RowSet::Slot key) {
    return atomicCAS(slot, RowSet::kEmpty, key);
  };
  if (set.insert(feature.replica, row, claim)) {
    atomicAdd(reinterpret_cast<unsigned long long*>(distinct_rows + feature.replica), 1ULL);
  }
}

// A thread per bucket.
__global__ void __launch_bounds__(kBlockThreads)
    measure_buckets(const SortedIds ids, const FaultTally* tally, uint32_t* first_places,
                    const Buckets result) {
  if (thread_index() >= ids.buckets) return;
  const auto bucket = static_cast<uint32_t>(thread_index());
  if (bucket == 0) *result.faults = static_cast<int64_t>(tally->count);
  const uint32_t begin = first_places[bucket] = ids.first_place_of(bucket);
  const uint32_t end = ids.first_place_of(bucket + 1);
  result.sizes[bucket] = {ids.parts_before(end) - ids.parts_before(begin), end - begin};
}

// A thread per place.
__global__ void __launch_bounds__(kBlockThreads)
    fill_buckets(const BatchView batch, const FeatureSharding* features, const SortedIds ids,
                 const uint32_t* first_places, const Buckets result) {
  if (thread_index() >= ids.size) return;
  const auto place = static_cast<int32_t>(thread_index());
  const uint32_t position = ids.positions[place];
  const uint32_t bucket = ids.keys[place];
  if (result.places != nullptr) {
    result.places[position] = bucket == ids.buckets ? static_cast<int32_t>(ids.size) : place;
  }
  if (bucket == ids.buckets) return;

  const Segment& segment = batch.segment_of_id(position);
  const FeatureSharding feature = features[segment.feature];
  const Table& table = batch.tables[segment.table];
  const int64_t id = feature.rows.local_id(table, table.row_of(batch.ids.indices[position]),
                                           bucket - feature.first_bucket);
  if (result.ids_are_64_bit) {
    static_cast<int64_t*>(result.ids)[place] = id;
  } else {
    static_cast<int32_t*>(result.ids)[place] = static_cast<int32_t>(id);
  }
  if (result.weights != nullptr) result.weights[place] = batch.ids.sample_weights[position];

  result.parts_of_ids[position] = kNoPart;
  if (ids.parts_before(place) == ids.parts_so_far[place]) return;
  const uint32_t first = first_places[bucket];
  const auto part = static_cast<int32_t>(first + ids.parts_before(place) - ids.parts_before(first));
  result.parts_of_ids[position] = part;
  result.part_starts[part] = place;
  result.part_rows[part] = ids.output_rows[position];
}

}  // namespace

void bucketize(const Stream& stream, const Batch& batch, const Bucketing& bucketing,
               const Buckets& result) {
  const int64_t size = batch.ids.indices.size;
  Scratch scratch;
  DeviceBatch on_device(batch, scratch);
  const FeatureSharding* features = nullptr;
  FaultTally* tally = nullptr;
  scratch.upload(bucketing.features, &features);
  scratch.upload(std::vector<FaultTally>(1), &tally);

  SortedIds ids = {};
  ids.buckets = bucketing.buckets;
  ids.size = static_cast<uint32_t>(size);
  uint32_t* keys[2] = {};
  uint32_t* positions[2] = {};
  char* storage = nullptr;
  size_t sort_bytes = 0;
  size_t scan_bytes = 0;
  const auto sort_and_scan = [&] {
    if (size == 0) return;
    void* const untyped_keys[] = {keys[0], keys[1]};
    const int sorted = sort_pairs<uint32_t>(stream.handle(), storage, sort_bytes, size,
                                            bit_width(bucketing.buckets), untyped_keys, positions);
    ids.keys = keys[sorted];
    ids.positions = positions[sorted];
    inclusive_scan(stream.handle(), storage, scan_bytes, size, ids, Sum{}, ids.parts_so_far);
  };
  sort_and_scan();  // without storage, so it only sets the size of that
  scratch.reserve(static_cast<int64_t>(greater(sort_bytes, scan_bytes)), &storage);
  for (uint32_t** array : {&keys[0], &keys[1], &positions[0], &positions[1]}) {
    scratch.reserve(size, array);
  }
  scratch.reserve(size, &ids.output_rows);
  scratch.reserve(size, &ids.parts_so_far);
  uint32_t* first_places = nullptr;
  scratch.reserve(bucketing.buckets, &first_places);
  RowSet set(batch, bucketing);
  scratch.reserve(set.size, &set.slots);
  scratch.allocate(stream);
  on_device.send(stream, scratch, tally);

  const BatchView& view = on_device.view();
  stream.copy(result.offsets, view.offsets, view.ids.offsets.size);
  stream.fill_bytes(result.distinct_rows, 0, bucketing.replicas);
  static_assert(~RowSet::kEmpty == 0, "the set is emptied by setting all bits");
  stream.fill_bytes(set.slots, 0xff, set.size);
  ids.keys = keys[0];
  ids.positions = positions[0];
  stream.launch(find_buckets, size, {}, view, features, ids, set, result.distinct_rows, tally);
  sort_and_scan();
  stream.launch(measure_buckets, bucketing.buckets, {}, ids, tally, first_places, result);
  stream.launch(fill_buckets, size, {}, view, features, ids, first_places, result);
}

}  // namespace tbe::cuda
