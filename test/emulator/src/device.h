// The state of the one emulated device.

#pragma once

#include <cstdint>
#include <mutex>

#include "block.h"
#include "random.h"
#include "traffic_counter.h"

namespace tbe::emulator::detail {

struct Device {
  explicit Device(uint64_t seed) : random(seed) {}

  std::recursive_mutex mutex;  // Guards all the rest, and the streams. Work holds it throughout.
  Random random;
  void (*observer)(const Launch*) = nullptr;
  Counters counters;
  TrafficCounter traffic{counters};
  Block block{random};
};

// Set up from the environment at first use.
Device& device();

}  // namespace tbe::emulator::detail
