// Constants that trade speed alone, except for kRunChunk. They were chosen on an H100.
#pragma once

#include <cstdint>
#include <cstdlib>  // XKNOB

namespace tbe::cuda {

inline int knob(const char* name, int value) {
  const char* text = getenv(name);
  return text ? atoi(text) : value;
}  // XKNOB
#ifndef X_FWD
#define X_FWD 4
#endif
#ifndef X_BWD
#define X_BWD 4
#endif
#ifndef X_CHUNK
#define X_CHUNK 8
#endif
#ifndef X_BLOCKS
#define X_BLOCKS 6
#endif
#ifndef X_CHUNK_BLOCKS
#define X_CHUNK_BLOCKS 6
#endif
#ifndef X_POOL_BLOCKS
#define X_POOL_BLOCKS 8
#endif
#ifndef X_THREADS
#define X_THREADS 128
#endif

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarp = 0xffffffffU;
constexpr int kBlockThreads = X_THREADS;
constexpr int kBlockWarps = kBlockThreads / kWarpSize;

// With fewer warps than this for each multiprocessor, a kernel cannot keep the memory busy.
constexpr int kWarpsToFillProcessor = 32;

// What a block may use without asking for more.
constexpr int kSharedBytesPerBlock = 48 * 1024;

// Loads that a thread starts before it uses the first. More cost registers, and so occupancy.
constexpr int kRowsInFlightForward = X_FWD;
constexpr int kRowsInFlightInRun = X_BWD;
constexpr int kRowsInFlightInChunk = X_CHUNK;

// With a lower mean length, a thread pools several bags at once to have that many rows in flight.
constexpr int kShortBag = 3;
constexpr int kShortBagsPerThread = 4;

// The most ids of a sequence that one thread copies, which spreads the cost of finding their table.
constexpr int kMostIdsPerCopyingThread = 16;

// The ids, or offsets, that each lane takes at once in the kernels that prepare a batch.
constexpr int kValuesPerLane = 8;

// Each tile of offsets reads the maximum of every tile before it, so their number is limited.
constexpr int kMostOffsetTiles = 1024;

// Lanes that share one id's dot product; with 16 bytes each they read a cache line.
constexpr int kLanesPerProduct = 8;

// A longer run of one row is summed in chunks of at least this size. It fixes the order of
// additions, and the kernels rely on its being the size of a warp.
constexpr int kRunChunk = kWarpSize;

}  // namespace tbe::cuda
