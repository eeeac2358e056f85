// A batch's ids, turned into what the kernels index with.
#pragma once

#include "core/faults.h"
#include "host/team.h"

namespace tbe::cache {

// While it lives, the cache that made it keeps its rows where they are. Any thread may drop it.
struct Lease {
  // Some ids of one table.
  struct Piece {
    int32_t table;
    int32_t pool;
    int64_t begin;
    int64_t end;
    bool has_misses = false;
  };

  // For each id, its slot or, in a table that is not cached, its row; kNoRow for none. Until the
  // cache has admitted an id, its place holds a lower number.
  std::unique_ptr<int64_t[]> indices;
  int64_t size = 0;
  std::vector<Piece> pieces;  // of cached tables
  int64_t lookups = 0;        // ids with a row in a cached table
  uint64_t fingerprint = 0;   // equal for equal batches
  Faults faults;
  host::Team team;

  uint64_t number = 0;  // counts a cache's leases
  uint64_t generation = 0;

  // Maps [0, ...) to [..., -2], and back.
  static constexpr int64_t flip(int64_t value) { return -2 - value; }
};

}  // namespace tbe::cache
