// The second step of the cache: finding each row in its set, or a way for it.
#pragma once

#include "cache_ids.cuh"

namespace tbe::cuda {

// What must happen in the slot of a distinct row. Any other value is the name of a changed row that
// lies there, and is to be written back before the load.
constexpr int64_t kNothingToMove = -1;
constexpr int64_t kOnlyLoad = -2;

// Sets the slot of each row that has or gets a way, and its entry in `moves`. The others keep
// kNoSlot.
void assign_ways(const Stream& stream, const DeviceCache& cache, const CacheIds& ids,
                 int64_t* moves, bool is_lookup);

}  // namespace tbe::cuda
