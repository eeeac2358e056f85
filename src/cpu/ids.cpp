#include "cpu/ids.h"

#include <algorithm>
#include <numeric>

#include "host/checked_batch.h"

namespace tbe::cpu {
namespace {

// Calls body(table, bag, position, index) for each id that is in a bag, in order.
template <class Body>
void for_each_id(const BatchView& batch, Body&& body) {
  batch.ids.indices.visit([&](const auto* indices) {
    for (int64_t number = 0; number < batch.segment_count; ++number) {
      const Segment segment = batch.segments[number];
      const Table table = batch.tables[segment.table];
      for (int64_t bag = segment.first_bag; bag < segment.end_bag; ++bag) {
        for (int64_t i = batch.offsets[bag], end = batch.offsets[bag + 1]; i < end; ++i) {
          body(table, bag, i, int64_t{indices[i]});
        }
      }
    }
  });
}

// Calls body(position) for each id that is in no bag.
template <class Body>
void for_each_stray(const BatchView& batch, Body&& body) {
  for (int64_t i = 0; i < batch.offsets[0]; ++i) body(i);
  for (int64_t i = batch.offsets[batch.ids.bags()]; i < batch.ids.indices.size; ++i) body(i);
}

}  // namespace

Faults repair(const Batch& batch, bool reports_faults, const RepairedIds& result) {
  host::Scratch scratch;
  const host::CheckedBatch checked(batch, scratch);
  std::copy_n(checked.offsets, batch.ids.offsets.size, result.offsets);
  bool has_faults = checked.has_bad_offsets;
  for_each_id(checked, [&](const Table& table, int64_t /*bag*/, int64_t position, int64_t index) {
    result.indices[position] = table.row_of(index);
    has_faults |= table.is_bad(index);
  });
  for_each_stray(checked, [&](int64_t position) { result.indices[position] = kPaddingIndex; });
  return has_faults && reports_faults ? checked.find_faults(BoundsMode::kWarn) : Faults{};
}

// A counting sort. Between its two passes, `places` holds each id's shard.
void bucketize(const Batch& batch, const RowSharding& sharding, const Buckets& result) {
  host::Scratch scratch;
  const host::CheckedBatch checked(batch, scratch);
  const int64_t bags = batch.ids.bags();
  std::fill_n(result.lengths, sharding.shards * bags, 0);
  for_each_id(checked, [&](const Table& table, int64_t bag, int64_t position, int64_t index) {
    const int32_t shard = sharding.shard_of(table, table.row_of(index));
    result.places[position] = shard;
    ++result.lengths[shard * bags + bag];
  });

  std::vector<int64_t> next(sharding.shards + 1);
  for (int32_t shard = 0; shard < sharding.shards; ++shard) {
    const int64_t* lengths = result.lengths + shard * bags;
    next[shard + 1] = std::accumulate(lengths, lengths + bags, next[shard]);
  }
  for_each_id(checked, [&](const Table& table, int64_t /*bag*/, int64_t position, int64_t index) {
    const int64_t shard = result.places[position];
    result.places[position] = next[shard];
    result.ids[next[shard]++] = sharding.local_id(table, table.row_of(index), shard);
  });
  for_each_stray(checked, [&](int64_t position) {
    result.places[position] = next.back();
    result.ids[next.back()++] = kPaddingIndex;
  });
}

}  // namespace tbe::cpu
