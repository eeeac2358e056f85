// One sort serves twice: by (set, tag), equal ids lie side by side, and so do the rows of a set.
#include "cache_ids.cuh"

#include "core/rounding.h"
#include "device_algorithms.cuh"
#include "for_each_id.cuh"

namespace tbe::cuda {
namespace {

using Placement = CacheIds::Placement;
using Sorted = CacheIds::Sorted;

constexpr uint64_t kNoKey = ~uint64_t{0};
constexpr uint64_t kOneSet = uint64_t{1} << 32;

// Rows with one tag are spread over all sets, starting at one that a hash of the tag picks.
__device__ __forceinline__ uint64_t key_of(const Placement& placement, uint64_t row) {
  const uint64_t tag = row / placement.sets;
  uint64_t set = row - tag * placement.sets + ((mix(0, tag) >> 32) * placement.sets >> 32);
  if (set >= placement.sets) set -= placement.sets;
  return set << placement.tag_bits | tag;
}

// For now `indices` gets the name of a cached row, and otherwise what it will keep.
__global__ void __launch_bounds__(kBlockThreads)
    make_cache_keys(const BatchView batch, const Placement placement, FaultTally* tally,
                    uint64_t* keys, uint32_t* positions, int64_t* indices) {
  const int64_t first = int64_t{warp_index()} * kIdsPerWarp;
  const int64_t end = lesser(first + kIdsPerWarp, batch.ids.indices.size);
  for (int64_t position = first + lane_index(); position < end; position += kWarpSize) {
    positions[position] = static_cast<uint32_t>(position);
    if (batch.is_in_a_bag(position)) continue;
    keys[position] = kNoKey;
    indices[position] = kPaddingIndex;
  }
  for_each_span_of_ids(batch, [&](const IdSpan& span) {
    const int64_t table = span.segment.table % placement.table_count;
    const int64_t first_row = placement.tables[table].first_row;
    span.for_each_id(batch, tally, [&](unsigned position, int64_t row) {
      const bool is_cached = first_row != CachedTable::kNotCached && row != kNoRow;
      keys[position] = is_cached ? key_of(placement, first_row + row) : kNoKey;
      indices[position] = is_cached ? table << Way::kRowBits | row : row;
    });
  });
}

// What the sorted id at that place adds to the counts of rows and sets.
struct NewRowAndSet {
  const uint64_t* keys;
  int tag_bits;

  TBE_INLINE uint64_t operator()(int64_t place) const {
    const uint64_t key = keys[place];
    const uint64_t before = place == 0 ? kNoKey : keys[place - 1];
    if (key == kNoKey || key == before) return 0;
    return (key ^ before) >> tag_bits == 0 ? 1 : 1 + kOneSet;
  }
};

struct Add {
  TBE_INLINE uint64_t operator()(uint64_t a, uint64_t b) const { return a + b; }
};

// A thread per sorted id.
__global__ void __launch_bounds__(kBlockThreads)
    list_distinct_ids(const Sorted sorted, const int64_t* names, const DistinctRows rows,
                      CacheCounts* counts, bool is_lookup) {
  const int64_t place = thread_index();
  if (place == 0) {
    ++counts->clock;
    if (is_lookup) counts->overflow_rows = 0;
  }
  if (place >= sorted.size || sorted.keys[place] == kNoKey) return;
  const uint64_t rank = sorted.ranks[place];
  const auto row_count = static_cast<uint32_t>(rank);
  const auto set_count = static_cast<uint32_t>(rank / kOneSet);
  const uint64_t added = rank - (place == 0 ? 0 : sorted.ranks[place - 1]);
  if (added != 0) {
    rows.names[row_count - 1] = names[sorted.positions[place]];
    rows.sets[row_count - 1] = static_cast<uint32_t>(sorted.keys[place] >> sorted.tag_bits);
    rows.slots[row_count - 1] = kNoSlot;
  }
  if (added > kOneSet) rows.set_starts[set_count - 1] = static_cast<int32_t>(row_count - 1);
  if (place + 1 < sorted.size && sorted.keys[place + 1] != kNoKey) return;
  rows.set_starts[set_count] = static_cast<int32_t>(row_count);
  *rows.counts = {row_count, set_count};
  if (is_lookup) counts->lookups += place + 1;
}

// A thread per id or offset, whichever there are more of.
__global__ void __launch_bounds__(kBlockThreads)
    write_slots(const Sorted sorted, const int32_t* slots, const BatchView batch,
                const FaultTally* tally, const BatchInSlots result) {
  const int64_t place = thread_index();
  if (place < batch.ids.offsets.size) {
    // A first offset other than 0 is bad as it is.
    const int64_t offset = batch.offsets[place];
    const bool is_spoilt = place == 0 && offset == 0 && result.stays_bad && has_faults(tally);
    result.offsets[place] = is_spoilt ? -1 : offset;
  }
  if (place >= sorted.size || sorted.keys[place] == kNoKey) return;
  result.indices[sorted.positions[place]] = slots[static_cast<uint32_t>(sorted.ranks[place]) - 1];
}

}  // namespace

CacheIds::CacheIds(const DeviceCache& cache, const Batch& batch, int64_t* indices, Scratch& scratch)
    : batch_(batch, scratch),
      counts_(cache.slots.counts),
      placement_{nullptr, static_cast<int32_t>(cache.tables.size()),
                 static_cast<uint32_t>(cache.slots.sets), bit_width(cache.rows / cache.slots.sets)},
      key_bits_(placement_.tag_bits + bit_width(cache.slots.sets)),  // kNoKey is above every set
      rows_{},
      sorted_{nullptr, nullptr, nullptr, batch.ids.indices.size, placement_.tag_bits},
      indices_(indices) {
  const int64_t size = sorted_.size;
  rows_.most_rows = lesser(size, cache.rows);
  rows_.most_sets = lesser(rows_.most_rows, cache.slots.sets);
  scratch.upload(cache.tables, &placement_.tables);
  scratch.upload(std::vector<DistinctRows::Counts>(1), &rows_.counts);
  scratch.reserve(rows_.most_rows, &rows_.names);
  scratch.reserve(rows_.most_rows, &rows_.sets);
  scratch.reserve(rows_.most_rows, &rows_.slots);
  scratch.reserve(rows_.most_sets + 1, &rows_.set_starts);
  if (indices == nullptr) scratch.reserve(size, &indices_);
  for (int buffer = 0; buffer < 2; ++buffer) {
    scratch.reserve(size, reinterpret_cast<uint64_t**>(&keys_[buffer]));
    scratch.reserve(size, &positions_[buffer]);
  }
  if (size == 0) return;
  size_t scan_bytes = 0;
  sort_pairs<uint64_t>(nullptr, nullptr, storage_bytes_, size, key_bits_, keys_, positions_);
  inclusive_scan(nullptr, nullptr, scan_bytes, size, NewRowAndSet{}, Add{},
                 static_cast<uint64_t*>(nullptr));
  storage_bytes_ = greater(storage_bytes_, scan_bytes);
  scratch.reserve(static_cast<int64_t>(storage_bytes_), &storage_);
}

void CacheIds::read(const Stream& stream, const Scratch& scratch, FaultTally* tally) const {
  batch_.send(stream, scratch, tally);
  stream.launch(make_cache_keys, threads_for_ids(batch_.view()), {}, batch_.view(), placement_,
                tally, static_cast<uint64_t*>(keys_[0]), positions_[0], indices_);
}

void CacheIds::list_rows(const Stream& stream, bool is_lookup) {
  if (sorted_.size > 0) {
    size_t bytes = storage_bytes_;
    const int full = sort_pairs<uint64_t>(stream.handle(), storage_, bytes, sorted_.size, key_bits_,
                                          keys_, positions_);
    sorted_.keys = static_cast<const uint64_t*>(keys_[full]);
    sorted_.positions = positions_[full];
    auto* const ranks = static_cast<uint64_t*>(keys_[1 - full]);
    sorted_.ranks = ranks;
    bytes = storage_bytes_;
    inclusive_scan(stream.handle(), storage_, bytes, sorted_.size,
                   NewRowAndSet{sorted_.keys, sorted_.tag_bits}, Add{}, ranks);
  }
  stream.launch(list_distinct_ids, greater<int64_t>(sorted_.size, 1), {}, sorted_, indices_, rows_,
                counts_, is_lookup);
}

void CacheIds::write_batch(const Stream& stream, const BatchInSlots& result,
                           const FaultTally* tally) const {
  const BatchView& view = batch_.view();
  stream.launch(write_slots, greater(sorted_.size, view.ids.offsets.size), {}, sorted_, rows_.slots,
                view, tally, result);
}

}  // namespace tbe::cuda
