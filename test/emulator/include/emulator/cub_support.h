// What the stand-ins for CUB's device-wide algorithms have in common.

#pragma once

#include <cstddef>
#include <cstdint>

#include "emulator/streams.h"

namespace tbe::emulator::detail {

// CUB's two-call protocol. Without storage, sets `bytes` to the size needed and returns false.
// With it, checks its size, queues an overwrite of all of it, counts the call and returns true.
bool claim_temporary_storage(const char* algorithm, void* storage, size_t& bytes, int64_t items,
                             cudaStream_t stream);

// Follows the emulator's seed.
bool flip_coin();

}  // namespace tbe::emulator::detail
