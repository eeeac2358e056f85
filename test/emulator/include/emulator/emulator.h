// Controls the SIMT emulator, which runs CUDA source on the host with one fiber per thread.
//
// Blocks run one at a time; within a block, one warp runs until all its lanes wait or exit; a lane
// runs until it synchronizes. The seed shuffles all three orders, so a missing barrier gives a
// wrong result, and what CUDA leaves undefined throws.
//
// Work on the null stream runs at once. On any other stream it runs as late as its events allow or,
// now and then by the seed, as early. So a missing wait for an event gives a wrong result too.
//
// Not modelled: graph capture, weak memory ordering (a shuffle orders memory here, but not on a
// GPU), and threads that spin until another thread writes.
//
// Any host thread may call these functions and launch kernels.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>

#include "emulator/runtime_api.h"

namespace tbe::emulator {

// Thrown by a launch or a CUB call that breaks CUDA's rules. The emulator stays usable.
class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Restarts the sequence of shuffled orders. The first seed is TBE_EMULATOR_SEED, or else 0.
void set_seed(uint64_t seed);

// Queues host work that never runs early.
void defer(cudaStream_t stream, std::function<void()> work);

// Like cudaStreamSynchronize, but not counted.
void finish(cudaStream_t stream);

// The pieces of work that wait in all streams.
int64_t pending_work();

// A kernel that is about to run, with its parameters laid out as CUDA passes them.
struct Launch {
  const void* kernel;
  const char* parameters;
  int64_t parameter_bytes;
  int64_t blocks;
  int64_t block_threads;
};

// `observer` is called before each kernel runs, until it is replaced; null calls nothing.
void observe_launches(void (*observer)(const Launch*));

// Fills memory with bytes that read as NaN in every floating-point type, and as a huge integer.
void poison(void* memory, size_t bytes);

// A warp access is the n-th execution of one __ldg, __ldca or __stwb by the lanes of one warp.
// Call sites are told apart by address, so each inlined or unrolled copy is its own site.
struct Counters {
  // Only accesses to the watched range add to these five.
  int64_t sectors_loaded = 0;  // Distinct 32-byte sectors of each warp access, summed.
  int64_t sectors_stored = 0;
  int64_t warp_accesses = 0;
  int64_t active_lanes = 0;
  int64_t max_accesses_per_thread = 0;  // Within one launch.

  int64_t launches = 0;
  int64_t cub_calls = 0;  // Without the calls that only ask for the size of temporary storage.
  int64_t stream_synchronizations = 0;
};

// Zeroes all counters and watches [begin, begin + bytes). Watching makes kernels much slower.
void start_counting(const void* begin = nullptr, size_t bytes = 0);

// Stops watching, and returns the totals since start_counting().
Counters stop_counting();

}  // namespace tbe::emulator

// The same controls for ctypes. Any shared library that links the emulator exports them.
#pragma GCC visibility push(default)
extern "C" {
void tbe_emulator_set_seed(uint64_t seed);
int64_t tbe_emulator_pending_work();
void tbe_emulator_observe_launches(void (*observer)(const tbe::emulator::Launch*));
void tbe_emulator_start_counting(const void* begin, size_t bytes);
void tbe_emulator_stop_counting(tbe::emulator::Counters* totals);
}
#pragma GCC visibility pop
