// The sizes beyond which the ops refuse a call.
#pragma once

#include <cstdint>

namespace tbe {

constexpr int64_t kMaxDim = 8192;  // a row's gradient must fit in a block's shared memory
constexpr int64_t kMaxRows = (int64_t{1} << 33) - 1;  // sorted in 64 bits, along with a position
constexpr int64_t kMaxIds = (int64_t{1} << 31) - 1;
constexpr int64_t kMaxBags = kMaxIds - 1;  // so that the offsets, too, number at most kMaxIds
constexpr int64_t kMaxTables = int64_t{1} << 20;
constexpr int64_t kMaxShards = int64_t{1} << 20;
constexpr int64_t kMaxUpdates = INT64_MAX - 1;  // so that the next step has a number

}  // namespace tbe
