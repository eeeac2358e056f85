// The one way to launch a kernel: a host compiler cannot parse <<<...>>>.

#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#include "emulator/language.h"
#include "emulator/runtime_api.h"

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  struct cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace tbe::emulator::detail {

template <class... Parameters>
std::vector<char> pack(const Parameters&... parameters) {
  std::vector<char> bytes;
  [[maybe_unused]] const auto append = [&](const void* value, size_t size, size_t alignment) {
    const size_t offset = (bytes.size() + alignment - 1) / alignment * alignment;
    bytes.resize(offset + size);
    std::memcpy(&bytes[offset], value, size);
  };
  (append(static_cast<const void*>(&parameters), sizeof(Parameters), alignof(Parameters)), ...);
  return bytes;
}

void launch(const cudaLaunchConfig_t& config, const void* kernel, std::vector<char> parameters,
            std::function<void()> run_thread);

}  // namespace tbe::emulator::detail

// Throws tbe::emulator::Fault if the configuration is wrong. A wrong kernel throws when it runs.
template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  using namespace tbe::emulator::detail;
  // Convert the arguments once, on the host.
  [&](Parameters... parameters) {
    launch(*config, reinterpret_cast<const void*>(kernel), pack(parameters...),
           [=] { kernel(parameters...); });
  }(std::forward<Arguments>(arguments)...);
  return cudaSuccess;
}
