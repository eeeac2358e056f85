// Constants that trade speed alone, except for kRunChunk.
#pragma once

#include <cstdint>

namespace tbe::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarp = 0xffffffffU;
constexpr int kBlockThreads = 128;
constexpr int kBlockWarps = kBlockThreads / kWarpSize;

// With fewer warps than this for each multiprocessor, a kernel cannot keep the memory busy.
constexpr int kWarpsToFillProcessor = 32;

// For __launch_bounds__: the blocks on a multiprocessor that leave each thread this many registers.
// A kernel names the fewest with which it does not spill.
constexpr int blocks_with_registers(int registers) { return 65536 / (registers * kBlockThreads); }

// What a block may use without asking for more.
constexpr int kSharedBytesPerBlock = 48 * 1024;

// Loads that a thread starts before it uses the first. More cost registers, and so occupancy.
constexpr int kRowsInFlightForward = 4;
constexpr int kRowsInFlightInRun = 4;
constexpr int kRowsInFlightInChunk = 8;

// Chunks differ in length, so their kernel has the warps to fill the device this many times.
constexpr int kWavesOfChunks = 2;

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
