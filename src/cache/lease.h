// A batch's ids, turned into what the kernels index with.
#pragma once

#include "core/faults.h"
#include "host/team.h"

namespace tbe::cache {

// A batch in host memory, as the ops take it. Its values are not trusted.
struct Request {
  IntArray indices;
  IntArray offsets;
  std::vector<int32_t> feature_tables;
  std::vector<int64_t> batch_sizes;
  BoundsMode bounds = BoundsMode::kIgnore;
};

// While it lives, whatever made it keeps its rows where they are. Any thread may drop it.
struct Lease {
  // Some ids of one table.
  struct Piece {
    int32_t table;
    int32_t pool;
    int64_t begin;
    int64_t end;
    int64_t misses = 0;
  };

  // The pieces of one table.
  struct Pieces {
    const Piece* first;
    const Piece* last;

    [[nodiscard]] const Piece* begin() const { return first; }
    [[nodiscard]] const Piece* end() const { return last; }
    [[nodiscard]] int32_t table() const { return first->table; }
  };

  // For each id, its slot or, in a table that has no slots, its row; kNoRow for none. Until a
  // missing id has got a slot, its place holds a lower number.
  std::unique_ptr<int64_t[]> indices;
  int64_t size = 0;
  std::vector<Piece> pieces;  // of the tables that have slots, in the order of those
  int64_t lookups = 0;        // ids with a row in such a table
  int64_t misses = 0;         // those that had no slot
  uint64_t fingerprint = 0;   // equal for equal batches
  Faults faults;
  host::Team team;

  uint64_t number = 0;  // counts a cache's leases
  uint64_t generation = 0;

  // Under admission, the ids without a row also lease their counters. Each of those stands for the
  // id at one position of this lease.
  std::shared_ptr<Lease> counters;
  std::vector<int64_t> counted_positions;

  [[nodiscard]] std::vector<Pieces> by_table() const {
    std::vector<Pieces> tables;
    for (const Piece& piece : pieces) {
      if (tables.empty() || tables.back().table() != piece.table)
        tables.push_back({&piece, &piece});
      ++tables.back().last;
    }
    return tables;
  }
};

}  // namespace tbe::cache
