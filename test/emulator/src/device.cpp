#include "device.h"

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "emulator/emulator.h"
#include "text.h"

namespace tbe::emulator {
namespace detail {
namespace {

uint64_t from_environment(const char* name) {
  const char* text = std::getenv(name);
  if (text == nullptr || *text == '\0') return 0;
  const char* end = text + std::strlen(text);
  uint64_t value = 0;
  const auto [parsed_end, error] = std::from_chars(text, end, value);
  if (error != std::errc() || parsed_end != end) {
    throw std::invalid_argument(concat(name, " must be a non-negative integer, not '", text, "'"));
  }
  return value;
}

}  // namespace

Device& device() {
  // Never destroyed: the destructors of other static objects may still call the runtime.
  static auto* const instance = new Device(from_environment("TBE_EMULATOR_SEED"));
  return *instance;
}

}  // namespace detail

using detail::device;

void set_seed(uint64_t seed) {
  const std::scoped_lock lock(device().mutex);
  device().random = detail::Random(seed);
}

void observe_launches(void (*observer)(const Launch*)) {
  const std::scoped_lock lock(device().mutex);
  device().observer = observer;
}

void start_counting(const void* begin, size_t bytes) {
  const std::scoped_lock lock(device().mutex);
  device().counters = {};
  device().traffic.watch(begin, bytes);
}

Counters stop_counting() {
  const std::scoped_lock lock(device().mutex);
  device().traffic.watch(nullptr, 0);
  return device().counters;
}

}  // namespace tbe::emulator
