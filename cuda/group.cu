#include "group.cuh"

#include <limits>
#include <numeric>

#include "device_algorithms.cuh"
#include "for_each_id.cuh"

namespace tbe::cuda {
namespace {

// The bags that hold a span's ids. The warp finds the first and the last together, which leaves
// each id a short bisection between them.
struct BagRange {
  unsigned first = 0;
  unsigned count = 0;

  __device__ __forceinline__ BagRange(const BatchView& batch, const IdSpan& span) {
    if (batch.ids.pooling == Pooling::kSequence) return;
    const auto bag_of = [&](unsigned position, unsigned low) {
      return last_that_holds(low, span.segment.end_bag - 1,
                             [&](unsigned bag) { return batch.offsets[bag] <= position; });
    };
    first = bag_of(span.begin, span.segment.first_bag);
    count = bag_of(span.end - 1, first) - first + 1;
  }

  [[nodiscard]] __device__ __forceinline__ unsigned bag_of(const BatchView& batch,
                                                           unsigned position) const {
    return first + last_not_above(count, position, [&](unsigned bag) {
             return static_cast<unsigned>(__ldg(batch.offsets + first + bag));
           });
  }
};

template <class Key>
__global__ void __launch_bounds__(kBlockThreads, blocks_with_registers(64))
    make_entries(const BatchView batch, const Groups groups, FaultTally* tally, Key* keys,
                 uint32_t* values, Source* sources) {
  const auto no_row = static_cast<Key>(groups.no_row);
  const int64_t ids_before_bags = batch.offsets[0];
  const int64_t ids_in_bags = batch.offsets[batch.ids.bags()] - ids_before_bags;
  for (int64_t stray = thread_index(); stray < groups.size - ids_in_bags; stray += thread_count()) {
    keys[stray < ids_before_bags ? stray : stray + ids_in_bags] = no_row;
  }

  for_each_span_of_ids(batch, [&](const IdSpan& span) {
    const Segment segment = span.segment;
    const bool is_trainable = batch.tables[segment.table].trainable;
    const int64_t first_key = groups.first_keys[segment.table];
    const auto start = static_cast<uint32_t>(segment.output_offset / groups.unit);
    const auto stride = static_cast<uint32_t>(segment.output_stride / groups.unit);
    const BagRange bags(batch, span);
    span.for_each_id(batch, tally, [&](unsigned position, int64_t row) {
      keys[position] = is_trainable && row != kNoRow ? static_cast<Key>(first_key + row) : no_row;
      if (batch.ids.pooling == Pooling::kSequence) {
        values[position] = position * stride;
        return;
      }
      const unsigned bag = bags.bag_of(batch, position);
      const uint32_t place = start + (bag - static_cast<unsigned>(segment.first_bag)) * stride;
      values[position] = sources == nullptr ? place : position;
      if (sources == nullptr) return;
      const float* weights = batch.ids.sample_weights;
      sources[position] = {place, batch.ids.bag_scale(batch.offsets[bag + 1] - batch.offsets[bag]) *
                                      (weights == nullptr ? 1.0F : weights[position])};
    });
  });
}

// The largest unit in which the start of every gradient row can be counted.
int64_t position_unit(const Batch& batch) {
  int64_t unit = 0;
  int64_t last = 0;
  for (const Segment& segment : batch.segments) {
    unit = std::gcd(unit, std::gcd(segment.output_offset, segment.output_stride));
    last = greater(last, batch.ids.pooling == Pooling::kSequence
                             ? segment.output_of_id(batch.ids.indices.size - 1)
                             : segment.output_of_bag(segment.end_bag - 1));
  }
  unit = greater<int64_t>(unit, 1);
  require(last / unit <= std::numeric_limits<uint32_t>::max(), "the output's gradient spans ", last,
          " elements; on CUDA, allowed are 2^32 times the greatest common divisor of the dims, ",
          unit);
  return unit;
}

template <class Body>
auto with_key_type(const Groups& groups, Body&& body) {
  return groups.keys.is_64_bit ? body(uint64_t{}) : body(uint32_t{});
}

}  // namespace

Grouper::Grouper(const Batch& batch, Scratch& scratch) : batch_(batch, scratch) {
  std::vector<int64_t> first_keys;
  first_keys.reserve(batch.tables.size());
  for (const Table& table : batch.tables) {
    first_keys.push_back(groups_.no_row);
    if (!table.trainable) continue;
    groups_.no_row += table.rows;
    groups_.max_dim = greater(groups_.max_dim, table.dim);
  }
  if (groups_.no_row == 0 || batch.ids.indices.size == 0 || batch.segments.empty()) return;

  const int64_t size = groups_.size = batch.ids.indices.size;
  groups_.keys = {nullptr, size, groups_.no_row > std::numeric_limits<int32_t>::max()};
  groups_.unit = position_unit(batch);
  groups_.table_count = static_cast<int32_t>(batch.tables.size());
  scratch.upload(first_keys, &groups_.first_keys);
  if (batch.ids.sample_weights != nullptr || batch.ids.pooling == Pooling::kMean) {
    scratch.reserve(size, &groups_.sources);
  }
  for (char*& keys : keys_) scratch.reserve(size * (groups_.keys.is_64_bit ? 8 : 4), &keys);
  for (uint32_t*& values : values_) scratch.reserve(size, &values);
  call_sort(nullptr);  // without storage, so it only sets the size of that
  scratch.reserve(static_cast<int64_t>(sort_bytes_), &sort_storage_);
}

void Grouper::make_entries(const Stream& stream, FaultTally* tally) {
  groups_.tables = batch_.view().tables;
  with_key_type(groups_, [&](auto key) {
    using Key = decltype(key);
    stream.launch(cuda::make_entries<Key>, threads_for_ids(batch_.view()), {}, batch_.view(),
                  groups_, tally, reinterpret_cast<Key*>(keys_[0]), values_[0],
                  const_cast<Source*>(groups_.sources));
  });
}

int Grouper::call_sort(cudaStream_t stream) {
  void* const keys[] = {keys_[0], keys_[1]};
  return with_key_type(groups_, [&](auto key) {
    return sort_pairs<decltype(key)>(stream, sort_storage_, sort_bytes_, groups_.size,
                                     bit_width(groups_.no_row), keys, values_);
  });
}

void Grouper::sort(cudaStream_t stream) {
  const int sorted = call_sort(stream);
  groups_.keys.data = keys_[sorted];
  groups_.values = values_[sorted];
}

void Grouper::run(const Stream& stream, const Scratch& scratch, FaultTally* tally) {
  if (groups_.size == 0) return;
  batch_.send(stream, scratch, tally);
  make_entries(stream, tally);
  sort(stream.handle());
}

}  // namespace tbe::cuda
