// The third step of the cache: moving rows, with their states, between host memory and the slots.
#pragma once

#include "cache_ids.cuh"

namespace tbe::cuda {

// Writes back the victims and loads the rows that assign_ways has placed. For a lookup, the rows
// without a way go to the overflow, which must be empty.
void load_rows(const Stream& stream, const CacheSlots& slots, const CacheIds& ids,
               const int64_t* moves, bool is_lookup);

// These write back the changed rows among some slots, and empty those.

// On the way it sends the report on the batch's faults.
void empty_overflow(const Stream& stream, const CacheSlots& slots, const CacheIds& ids,
                    const FaultReport& report);

void empty_all_slots(const Stream& stream, const CacheSlots& slots, const CachedTable* tables);

}  // namespace tbe::cuda
