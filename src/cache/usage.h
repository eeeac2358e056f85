// How often and how lately an id of a hashed table has been seen.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/row_sharding.h"
#include "store/rows.h"

namespace tbe::cache {

// The end of a packed row. store/horizons.h says which stamps mean that the row is gone.
struct Usage {
  int64_t count = 0;
  int64_t stamp = 0;
};

// The stamp of a slot whose id has no row. The slot holds the id's first value.
constexpr int64_t kNoRowStamp = 0;
// Likewise, but the slot has not been filled.
constexpr int64_t kUnfilledStamp = -1;

// A stamp is a step times kStampsPerStep, plus a cohort. Rows are forgotten a cohort at a time, so
// a step is divided into as many as keep a capped table nearly full. The rows that a step trains
// are in kLastTrainedCohort or below it, and rows that are made by a write after it are above.
constexpr int64_t kStampsPerStep = 2048;
constexpr int64_t kLastTrainedCohort = 15;
constexpr int64_t kMaxHashedStep = int64_t{1} << 51;

constexpr int64_t last_stamp_of(int64_t step) { return (step + 1) * kStampsPerStep - 1; }

// Nobody knows how many rows will be written, so their cohorts follow the hash as floating-point
// numbers do: each holds about a 32nd as many as all those above it, or fewer.
inline int64_t stamp_of_written_row(int64_t id, int64_t step) {
  constexpr int kBits = 5;
  const uint64_t hash = RowSharding::hash(id);
  const int exponent = greater(64 - __builtin_clzll(hash | 1) - (kBits + 1), 0);
  return last_stamp_of(step) - (exponent << kBits) - static_cast<int64_t>(hash >> exponent);
}

// Packed rows are not aligned.
inline Usage usage_of(const store::Rows& rows, size_t index) {
  Usage usage;
  std::memcpy(&usage, rows.row(index + 1) - sizeof usage, sizeof usage);
  return usage;
}

inline void set_usage(store::Rows& rows, size_t index, const Usage& usage) {
  std::memcpy(rows.row(index + 1) - sizeof usage, &usage, sizeof usage);
}

}  // namespace tbe::cache
