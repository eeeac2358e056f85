// A stand-in for the CUDA runtime that runs nothing, and notes what it is asked to do. Linked with
// objects that nvcc has compiled, it shows what their launch code, and CUB's, puts on the streams.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tbe::recorder {

enum class Kind : uint8_t { kKernel, kMemset, kCopy, kEventRecord, kEventWait, kHostWait };

struct Call {
  Kind kind;
  const void* stream;
  std::string kernel{};  // its mangled name
};

// The calls since this was last asked.
std::vector<Call> take_calls();

// Makes every stream say that it is being captured in a graph, or not.
void set_capturing(bool is_capturing);

using LaunchObserver = void (*)(const char* kernel, void** arguments, int blocks, int block_width,
                                int block_height);

}  // namespace tbe::recorder

// For ctypes. Null observes nothing.
extern "C" __attribute__((visibility("default"))) void tbe_recorder_observe_launches(
    tbe::recorder::LaunchObserver observer);
