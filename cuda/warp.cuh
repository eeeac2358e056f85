// What the lanes of a warp compute together. All 32 must make each of these calls: for a mask that
// the compiler cannot see, it would add a slow instruction that finds the lanes at run time.
#pragma once

#include "launch.cuh"

namespace tbe::cuda {

// The number of a set bit, such as a lane in a mask. These two need at least one.
__device__ __forceinline__ int lowest_bit(unsigned bits) {
  return __ffs(static_cast<int>(bits)) - 1;
}

__device__ __forceinline__ int highest_bit(unsigned bits) {
  return kWarpSize - 1 - __clz(static_cast<int>(bits));
}

// The greatest of the values in this lane and those before it.
__device__ __forceinline__ int running_maximum(int value) {
  TBE_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value = greater(value, __shfl_up_sync(kFullWarp, value, distance));
  }
  return value;
}

__device__ __forceinline__ int in_last_lane(int value) {
  return __shfl_sync(kFullWarp, value, kWarpSize - 1);
}

// The last `i` in [low, high] for which holds(i), given that it holds for `low` and is false from
// some point on. Each round tries 32 places at once.
template <class Predicate>
__device__ __forceinline__ unsigned last_that_holds(unsigned low, unsigned high,
                                                    Predicate&& holds) {
  while (low < high) {
    const unsigned step = divide_up(high - low, kWarpSize);
    const unsigned place = low + (lane_index() + 1) * step;
    low += __popc(__ballot_sync(kFullWarp, holds(lesser(place, high)) && place <= high)) * step;
    high = lesser(high, low + step - 1);
  }
  return low;
}

// The same from 0, in fewer rounds if the answer is much less than `high`.
template <class Predicate>
__device__ __forceinline__ unsigned last_that_holds_nearby(unsigned high, Predicate&& holds) {
  const unsigned place = 1U << lane_index();
  const int powers = __popc(__ballot_sync(kFullWarp, place <= high && holds(place)));
  const unsigned below_next_power = (1U << powers) - 1;
  return last_that_holds((below_next_power + 1) / 2, lesser(high, below_next_power), holds);
}

// A warp cut into equal groups, and this lane's place among them.
struct LaneGroup {
  int size;  // a power of two
  int groups;
  int index;
  int rank;

  // The smallest groups of at least `lanes` lanes, or else the whole warp.
  __device__ __forceinline__ explicit LaneGroup(int lanes) {
    // All lanes have the same value. The shuffle tells the compiler so, and keeps it from working
    // the value out again in every round of a loop.
    const int bits = in_last_lane(32 - __clz(lesser(lanes, kWarpSize) - 1));
    size = 1 << bits;
    groups = kWarpSize >> bits;
    index = lane_index() >> bits;
    rank = lane_index() & (size - 1);
  }

  // A tree of additions whose result goes to every lane of the group.
  [[nodiscard]] __device__ __forceinline__ float sum(float value) const {
    TBE_UNROLL
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance >= size) break;
      value += __shfl_xor_sync(kFullWarp, value, distance);
    }
    return value;
  }

  // The same over the lanes of one rank in all groups.
  [[nodiscard]] __device__ __forceinline__ float sum_across_groups(float value) const {
    for (int distance = size; distance < kWarpSize; distance *= 2) {
      value += __shfl_xor_sync(kFullWarp, value, distance);
    }
    return value;
  }
};

}  // namespace tbe::cuda
