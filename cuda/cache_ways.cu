// A warp owns a set, with a lane for each way. So no lock and no atomic decides a slot, and the
// same calls always fill the cache alike.
#include "cache_ways.cuh"

#include "warp.cuh"

namespace tbe::cuda {
namespace {

static_assert(kWays == kWarpSize);

// A way's count of uses halves for each so many calls that do not use it.
constexpr uint32_t kCallsToHalveUses = 256;
constexpr uint32_t kMaxAge = (1U << 17) - 1;

struct Policy {
  uint32_t pinned_calls;
  bool evicts_by_frequency;
  bool is_lookup;
};

__device__ __forceinline__ uint32_t recent_uses(const Way& way, uint32_t age) {
  return (way.marks & Way::kUses) >> lesser(age / kCallsToHalveUses, 8U);
}

// The highest goes first, and 0 never. No two lanes have the same.
__device__ __forceinline__ uint32_t claim_to_go(const Way& way, uint32_t now,
                                                const Policy& policy) {
  const uint32_t age = now - way.stamp;
  uint32_t claim = (Way::kUses + 1) * (kMaxAge + 1);
  if ((way.marks & Way::kOccupied) != 0) {
    if (age <= policy.pinned_calls) return 0;
    const uint32_t rarity = policy.evicts_by_frequency ? Way::kUses - recent_uses(way, age) : 0;
    claim = rarity * (kMaxAge + 1) + lesser(age, kMaxAge);
  }
  return claim * kWarpSize + lane_index();
}

__device__ __forceinline__ uint32_t highest_in_warp(uint32_t value) {
  TBE_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value = greater(value, __shfl_xor_sync(kFullWarp, value, distance));
  }
  return value;
}

// The overflow has the latest lookup's rows in their order, whose update may still be to come.
__device__ __forceinline__ bool is_in_overflow(const CacheSlots& slots, uint32_t set,
                                               int64_t name) {
  if (slots.counts->overflow_rows == 0) return false;
  const Way* entries = slots.ways + slots.sets * kWays;
  uint32_t low = 0;
  for (auto high = static_cast<uint32_t>(slots.counts->overflow_entries); high - low > 1;) {
    const uint32_t middle = (low + high) / 2;
    const Way entry = entries[middle];
    const bool is_above = entry.stamp > set || (entry.stamp == set && entry.name > name);
    (is_above ? high : low) = middle;
  }
  return entries[low].name == name && entries[low].marks != 0;
}

__global__ void __launch_bounds__(kBlockThreads)
    find_ways(const CacheSlots slots, const CachedTable* tables, const DistinctRows rows,
              const Policy policy, int64_t* moves) {
  if (warp_index() >= rows.counts->sets) return;
  const int32_t begin = rows.set_starts[warp_index()];
  const int32_t end = rows.set_starts[warp_index() + 1];
  const uint32_t set = rows.sets[begin];
  const auto slot = static_cast<int32_t>(set * kWays + lane_index());
  const auto now = static_cast<uint32_t>(slots.counts->clock);
  Way way = slots.ways[slot];

  // Each way looks for its own row, so that a set with thousands of ids takes only a few steps
  // more.
  int32_t row = begin;
  for (int32_t count = end - begin; count > 1; count -= count / 2) {
    if (rows.names[row + count / 2] <= way.name) row += count / 2;
  }
  bool is_used = (way.marks & Way::kOccupied) != 0 && rows.names[row] == way.name;
  if (is_used) {
    rows.slots[row] = slot;
    moves[row] = kNothingToMove;
    way.marks = (way.marks & ~Way::kUses) | recent_uses(way, now - way.stamp);
  }

  if (__popc(__ballot_sync(kFullWarp, is_used)) < end - begin) {
    __syncwarp();  // the hits have been written
    uint32_t claim = is_used ? 0 : claim_to_go(way, now, policy);
    bool has_evicted = false;
    for (int64_t first = begin; first < end && __any_sync(kFullWarp, claim != 0);
         first += kWarpSize) {
      const int64_t own = first + lane_index();
      // A prefetch must not make a second copy of a row in the overflow.
      const bool needs_way = own < end && rows.slots[own] == kNoSlot &&
                             (policy.is_lookup || !is_in_overflow(slots, set, rows.names[own]));
      unsigned waiting = __ballot_sync(kFullWarp, needs_way);
      __syncwarp();  // the slots have been read
      for (; waiting != 0; waiting &= waiting - 1) {
        const uint32_t highest = highest_in_warp(claim);
        if (highest == 0) break;
        if (claim != highest) continue;
        const int64_t missing = first + lowest_bit(waiting);
        rows.slots[missing] = slot;
        moves[missing] = (way.marks & Way::kDirty) != 0 ? way.name : kOnlyLoad;
        has_evicted = way.marks != 0;
        way = {rows.names[missing], now, Way::kOccupied};
        is_used = true;
        claim = 0;
      }
    }
    const int evictions = __popc(__ballot_sync(kFullWarp, has_evicted));
    if (lane_index() == 0 && evictions > 0)
      atomicAdd(&slots.counts->evictions, CacheCounts::Count(evictions));
  }

  if (!is_used) return;
  way.stamp = now;
  if (policy.is_lookup && (way.marks & Way::kUses) < Way::kUses) ++way.marks;
  if (tables[way.name >> Way::kRowBits].is_written) way.marks |= Way::kDirty;
  slots.ways[slot] = way;
}

}  // namespace

void assign_ways(const Stream& stream, const DeviceCache& cache, const CacheIds& ids,
                 int64_t* moves, bool is_lookup) {
  const Policy policy = {cache.pinned_calls, cache.evicts_by_frequency, is_lookup};
  stream.launch(find_ways, ids.rows().most_sets * kWarpSize, {}, cache.slots, ids.tables(),
                ids.rows(), policy, moves);
}

}  // namespace tbe::cuda
