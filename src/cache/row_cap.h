// Keeps hashed tables within their caps, by forgetting the rows that were trained longest ago.
//
// Rows of one step go in the order of RowSharding::hash. Every rank has a range of those values, so
// the ranks need only exchange counts, and the same rows go under any plan.
#pragma once

#include <functional>

#include "cache/census.h"
#include "cache/slot_map.h"
#include "cache/usage.h"

namespace tbe::cache {

// Gives every rank's numbers, this rank's among them. All ranks call it.
using Numbers = std::vector<int64_t>;
using Gather = std::function<std::vector<Numbers>(const Numbers&)>;

// This rank's part of a table, right after a step.
struct CappedTable {
  int64_t cap;
  Census& census;
  const Slots& trained;  // the slots of the step's rows, all in its last cohort
  const int64_t* ids;    // these two by slot
  Usage* usage;
};

// Raises the horizons. A table that was over its cap is left at least nine tenths full.
void keep_caps(const std::vector<CappedTable>& tables, const Gather& gather,
               const host::Team& team);

}  // namespace tbe::cache
