// Which back end serves which tensors, and what this build holds.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/backend.h"

namespace tbe {

// The SIMD kernels or, with TBE_BACKEND=cuda-emulated, the CUDA source in the emulator.
TBE_EXPORT const Backend& backend_for_cpu_tensors();

// Throws if CUDA was not built, or the driver is too old.
TBE_EXPORT const Backend& backend_for_cuda_tensors();

// Makes a runtime for work outside an op: on that GPU or, without one, on the host.
using RuntimeFactory = std::unique_ptr<Runtime> (*)(std::optional<int> gpu);

// libtbe sets it to torch's when it is loaded.
TBE_EXPORT RuntimeFactory& runtime_factory();

struct BuildInfo {
  std::string version;
  std::string backend;  // for CPU tensors
  std::string cpu_isa;
  std::vector<std::string> cpu_isas_built;
  std::vector<std::string> cpu_isas_supported;
  std::string cuda_version;  // empty without CUDA
  std::string cuda_architectures;
  std::string cuda_driver_needed;  // the oldest release of NVIDIA's driver that runs the kernels
  bool rocksdb = false;
  std::string compiler;
};

// Throws if TBE_BACKEND or TBE_CPU_ISA asks for what is not there.
TBE_EXPORT BuildInfo build_info();

}  // namespace tbe
