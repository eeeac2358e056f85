// A lane looks at each slot, and then the whole warp moves one row after another. So a row crosses
// the link in whole, neighbouring sectors.
#include "cache_rows.cuh"

#include "cache_ways.cuh"
#include "warp.cuh"

namespace tbe::cuda {
namespace {

using Count = CacheCounts::Count;

constexpr int64_t kNoName = -1;
constexpr int kLeastRowsPerWarp = 4;

__device__ __forceinline__ int64_t row_of(int64_t name) {
  return name & ((int64_t{1} << Way::kRowBits) - 1);
}

template <class Unit>
__device__ __forceinline__ void copy_units(char* target, const char* source, int bytes) {
  constexpr int kSize = sizeof(Unit);
  for (int at = lane_index() * kSize; at < bytes; at += kWarpSize * kSize) {
    __stwb(reinterpret_cast<Unit*>(target + at),
           __ldca(reinterpret_cast<const Unit*>(source + at)));
  }
}

enum class Direction : uint8_t { kLoad, kWriteBack };

// All lanes call it, with the same arguments. Returns the row's bytes.
template <Direction kDirection>
__device__ __forceinline__ int move_row(const CacheSlots& slots, const CachedTable* tables,
                                        int64_t name, int64_t slot) {
  const CachedTable& table = tables[name >> Way::kRowBits];
  TBE_UNROLL
  for (int index = 0; index < kMaxCacheColumns; ++index) {
    const CacheColumn column = table.columns[index];
    if (column.bytes == 0) break;
    char* const on_host = column.base + row_of(name) * column.bytes;
    char* const in_slot = slots.columns[index].base + slot * slots.columns[index].bytes;
    char* const target = kDirection == Direction::kLoad ? in_slot : on_host;
    const char* const source = kDirection == Direction::kLoad ? on_host : in_slot;
    const auto bits = static_cast<unsigned>(reinterpret_cast<uintptr_t>(on_host) |
                                            reinterpret_cast<uintptr_t>(in_slot) | column.bytes);
    if (bits % sizeof(uint4) == 0) {
      copy_units<uint4>(target, source, column.bytes);
    } else if (bits % sizeof(unsigned) == 0) {
      copy_units<unsigned>(target, source, column.bytes);
    } else {
      copy_units<unsigned short>(target, source, column.bytes);
    }
  }
  return table.row_bytes;
}

// Moves the row of each lane that names one, and counts them.
template <Direction kDirection>
__device__ __forceinline__ void move_each(const CacheSlots& slots, const CachedTable* tables,
                                          int64_t name, int32_t slot) {
  const unsigned lanes = __ballot_sync(kFullWarp, name >= 0);
  if (lanes == 0) return;
  int bytes = 0;
  for (unsigned left = lanes; left != 0; left &= left - 1) {
    const int lane = lowest_bit(left);
    bytes += move_row<kDirection>(slots, tables, __shfl_sync(kFullWarp, name, lane),
                                  __shfl_sync(kFullWarp, slot, lane));
  }
  if (lane_index() != 0) return;
  CacheCounts& counts = *slots.counts;
  atomicAdd(kDirection == Direction::kLoad ? &counts.misses : &counts.rows_written,
            Count(__popc(lanes)));
  atomicAdd(kDirection == Direction::kLoad ? &counts.bytes_read : &counts.bytes_written,
            Count(bytes));
}

// A warp per `rows_per_warp` distinct rows.
__global__ void __launch_bounds__(kBlockThreads, blocks_with_registers(48))
    exchange_rows(const CacheSlots slots, const CachedTable* tables, const DistinctRows rows,
                  const int64_t* moves, int rows_per_warp, bool is_lookup) {
  const uint32_t count = rows.counts->rows;
  const int64_t first = int64_t{warp_index()} * rows_per_warp;
  if (first >= count) return;
  const int64_t row = first + lane_index();
  const bool has_row = lane_index() < rows_per_warp && row < count;
  const int64_t name = has_row ? rows.names[row] : kNoName;
  int32_t slot = has_row ? rows.slots[row] : kNoSlot;
  int64_t move = slot == kNoSlot ? kNothingToMove : moves[row];

  const bool overflows = is_lookup && has_row && slot == kNoSlot;
  if (is_lookup && has_row) {
    const auto own = static_cast<int32_t>(slots.sets * kWays + row);
    uint32_t marks = 0;
    if (overflows) {
      rows.slots[row] = slot = own;
      move = kOnlyLoad;
      marks = Way::kOccupied | (tables[name >> Way::kRowBits].is_written ? Way::kDirty : 0);
    }
    slots.ways[own] = {name, rows.sets[row], marks};
    if (row == 0) slots.counts->overflow_entries = count;
  }
  const int overflowing = __popc(__ballot_sync(kFullWarp, overflows));
  if (lane_index() == 0 && overflowing > 0)
    atomicAdd(&slots.counts->overflow_rows, Count(overflowing));

  move_each<Direction::kWriteBack>(slots, tables, move, slot);
  __syncwarp();  // a victim of another table may have been read by other lanes than will load
  if (move != kNothingToMove) slots.ids[slot] = row_of(name);
  move_each<Direction::kLoad>(slots, tables, move == kNothingToMove ? kNoName : name, slot);
}

// A thread per slot from `first` on.
__global__ void __launch_bounds__(kBlockThreads)
    write_back_rows(const CacheSlots slots, const CachedTable* tables, int64_t first,
                    const BatchView batch, const FaultReport report) {
  report.send(batch);
  const int64_t overflow = slots.sets * kWays;
  const CacheCounts& counts = *slots.counts;
  const int64_t end =
      overflow + (counts.overflow_rows == 0 ? 0 : static_cast<int64_t>(counts.overflow_entries));
  const int64_t slot = first + thread_index();
  if (slot - lane_index() >= end) return;
  const Way way = slot < end ? slots.ways[slot] : Way{};
  if (way.marks != 0) slots.ways[slot].marks = 0;
  move_each<Direction::kWriteBack>(slots, tables,
                                   (way.marks & Way::kDirty) != 0 ? way.name : kNoName,
                                   static_cast<int32_t>(slot));
}

}  // namespace

void load_rows(const Stream& stream, const CacheSlots& slots, const CacheIds& ids,
               const int64_t* moves, bool is_lookup) {
  const int64_t most = ids.rows().most_rows;
  const int rows_per_warp = stream.items_per_warp(most, kLeastRowsPerWarp, kWarpSize);
  stream.launch(exchange_rows, divide_up(most, rows_per_warp) * kWarpSize, {}, slots, ids.tables(),
                ids.rows(), moves, rows_per_warp, is_lookup);
}

void empty_overflow(const Stream& stream, const CacheSlots& slots, const CacheIds& ids,
                    const FaultReport& report) {
  stream.launch(write_back_rows, greater<int64_t>(slots.overflow, 1), {}, slots, ids.tables(),
                slots.sets * kWays, ids.batch().view(), report);
}

void empty_all_slots(const Stream& stream, const CacheSlots& slots, const CachedTable* tables) {
  stream.launch(write_back_rows, slots.sets * kWays + slots.overflow, {}, slots, tables, int64_t{0},
                BatchView{}, FaultReport{});
}

}  // namespace tbe::cuda
