// How the stand-ins for CUDA's calls put their work on a stream.

#pragma once

#include <functional>

#include "emulator/runtime_api.h"

namespace tbe::emulator::detail {

// On the null stream, runs `work` at once. On any other, see emulator.h. The work runs while the
// device's mutex is held.
void enqueue(cudaStream_t stream, std::function<void()> work);

}  // namespace tbe::emulator::detail
