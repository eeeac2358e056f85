// Which NVIDIA driver the CUDA kernels need. Versions are CUDA's: 12090 stands for 12.9.
#pragma once

#include <stdexcept>
#include <string>

#include "core/errors.h"

namespace tbe {

struct DriverFloor {
  int cuda_version;
  const char* release;
};

// A runtime works with any driver of its major version. Our kernels also need the parameters of
// more than 4 KB that came with CUDA 12.1.
inline DriverFloor driver_floor(int runtime_version) {
  return runtime_version < 13000 ? DriverFloor{12010, "R530"} : DriverFloor{13000, "R580"};
}

// `driver_version` is the newest CUDA that the driver supports, or 0 if there is no driver.
// Without this check, the first launch would fail with a message that names no version.
inline void require_driver(int driver_version, int runtime_version) {
  const DriverFloor floor = driver_floor(runtime_version);
  if (driver_version >= floor.cuda_version) return;
  const auto text = [](int version) {
    return concatenate("CUDA ", version / 1000, ".", version % 1000 / 10);
  };
  throw std::runtime_error(concatenate(
      "torch-tbe was built with ", text(runtime_version), " and needs NVIDIA driver ",
      floor.release, " or later, but ",
      driver_version == 0 ? "found no driver" : "this one is for " + text(driver_version)));
}

}  // namespace tbe
