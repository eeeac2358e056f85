// Constants that trade speed alone, except for kRunChunk.
#pragma once

#include "cpu/kernels.h"
#include "host/prefetch.h"

namespace tbe::cpu {

// Cache lines requested ahead of their use, to cover the latency of memory.
constexpr int kLinesAheadForward = 256;
constexpr int kLinesAheadBackward = 96;
constexpr int kGradientRowsAhead = 16;
constexpr int64_t kProbesAhead = 48;  // into the index of a served table

TBE_INLINE int rows_ahead(int lines_ahead, int row_bytes) {
  return greater(lesser(lines_ahead / divide_up(row_bytes, host::kCacheLine), kMaxRowsAhead), 2);
}

// A larger output would not stay in the cache until it is read.
constexpr int64_t kMinStreamedOutputBytes = int64_t{24} << 20;

// Gradient rows of a table that exceed this are prefetched.
constexpr int64_t kCachedGradientBytes = int64_t{512} << 10;

// A longer run of one row is summed in chunks of this size. It fixes the order of additions, so
// changing it changes the last bits of results.
constexpr int64_t kRunChunk = kMaxSpanEntries / 2;

constexpr int kMaxRadixBits = 13;

// Sharing a table among threads costs a fraction more work, and a fixed amount for the barriers
// (in the units of TableGradient::cost).
constexpr int64_t kSharingLossDivisor = 8;
constexpr int64_t kSharingCost = 100000;

}  // namespace tbe::cpu
