// A rank's batch, sorted by the shards that hold its rows.
//
// A bucket has the ids of one feature that go to one row-wise shard, in the batch's order. A
// feature whose rows are not split has one bucket. Within a bucket, a part is the ids of one bag
// or, in a sequence, one id. A shard returns one row for each part, which is the part's sum.
// Parts are never empty, so no more rows travel than there are ids, nor than bags times shards.
#pragma once

#include "core/batch_view.h"
#include "core/rounding.h"
#include "core/row_sharding.h"

namespace tbe {

constexpr int32_t kNoPart = -1;
constexpr int32_t kNotReplicated = -1;

struct FeatureSharding {
  RowSharding rows;
  int32_t first_bucket;
  int32_t replica;  // its table's number among the replicated ones, or kNotReplicated
  Pooling pooling;
};

// Each feature has a table of its own in the batch, of which only the size matters.
struct Bucketing {
  std::vector<FeatureSharding> features;
  int32_t buckets = 0;
  int32_t replicas = 0;
};

struct BucketSize {
  int64_t parts;
  int64_t ids;
};

// A bucket's parts are numbered from the position of its first id, so that no bucket's numbers
// depend on how many parts the others have. Ids that are in no bag are left out.
struct Buckets {
  void* ids;  // bucket after bucket, repaired, and as their shards call them
  bool ids_are_64_bit;
  float* weights;  // in the same order; set if the batch has per-sample weights
  int32_t*
      places;  // optional: for each id of the batch, its position in `ids`, or the batch's size

  int32_t* part_starts;  // the position in `ids` of each part's first
  int32_t* part_rows;    // which of its feature's output rows each part is added to
  // For each id of the batch, the part that starts with it, or kNoPart. Where rows are not split,
  // it is set only for the ids that start one.
  int32_t* parts_of_ids;
  int64_t* offsets;  // the batch's, repaired

  int64_t* faults;         // the number of bad indices and offsets
  int64_t* distinct_rows;  // for each replicated table
  BucketSize* sizes;
};

// An open-addressed set, which counts the distinct rows of replicated tables.
struct RowSet {
  using Slot = unsigned long long;  // the type of CUDA's atomics
  static constexpr Slot kEmpty = ~Slot{0};

  Slot* slots = nullptr;
  int64_t size = 0;
  int32_t replicas;

  RowSet(const Batch& batch, const Bucketing& bucketing) : replicas(bucketing.replicas) {
    int64_t rows = 0;
    for (size_t feature = 0; feature < bucketing.features.size(); ++feature) {
      if (bucketing.features[feature].replica != kNotReplicated) rows += batch.tables[feature].rows;
    }
    if (replicas > 0) size = int64_t{2} << bit_width(lesser(rows, batch.ids.indices.size));
  }

  // Returns whether the row is new. claim(slot, key) fills the slot if it is empty, and returns
  // what it held before.
  template <class Claim>
  [[nodiscard]] TBE_INLINE bool insert(int32_t replica, int64_t row, Claim&& claim) const {
    const Slot key = row * replicas + replica;
    for (uint64_t at = mix(0, key);; ++at) {
      const Slot found = claim(slots + (at & (size - 1)), key);
      if (found == kEmpty || found == key) return found == kEmpty;
    }
  }
};

}  // namespace tbe
