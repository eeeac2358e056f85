// How often and how lately an id of a hashed table has been seen.
#pragma once

#include <cstdint>
#include <cstring>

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
constexpr int64_t kStampsPerStep = 32;
constexpr int64_t kLastTrainedCohort = 15;
constexpr int64_t kMaxHashedStep = int64_t{1} << 57;

constexpr int64_t last_stamp_of(int64_t step) { return (step + 1) * kStampsPerStep - 1; }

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
