#include "emulator/runtime_api.h"

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <map>
#include <utility>

#include "device.h"
#include "emulator/emulator.h"
#include "emulator/streams.h"

namespace {

namespace emulator = tbe::emulator;

// Few, so that small tests reach the launches that a large batch gets on a real device.
constexpr int kMultiprocessors = 2;
constexpr size_t kHostAlignment = 256;

thread_local cudaError_t last_error = cudaSuccess;

cudaError_t fail(cudaError_t error) { return last_error = error; }

auto lock_device() { return std::unique_lock(emulator::detail::device().mutex); }

// The size of each block from cudaHostAlloc, by its address. Guarded by the device's mutex.
std::map<uintptr_t, size_t>& pinned_blocks() {
  static auto* const blocks = new std::map<uintptr_t, size_t>;
  return *blocks;
}

bool is_pinned(const void* pointer) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const auto next = pinned_blocks().upper_bound(address);
  if (next == pinned_blocks().begin()) return false;
  const auto [begin, bytes] = *std::prev(next);
  return address - begin < bytes;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorNotReady:
      return "device not ready";
  }
  return "unrecognized error code";
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (device != 0) return fail(cudaErrorInvalidDevice);
  if (attribute != cudaDevAttrMultiProcessorCount) return fail(cudaErrorInvalidValue);
  *value = kMultiprocessors;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t bytes,
                            cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  if (destination == nullptr || source == nullptr) return fail(cudaErrorInvalidValue);
  emulator::detail::enqueue(stream, [=] { std::memcpy(destination, source, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* destination, int value, size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  if (destination == nullptr) return fail(cudaErrorInvalidValue);
  emulator::detail::enqueue(stream, [=] { std::memset(destination, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  thread_local cudaStreamCaptureMode current = cudaStreamCaptureModeGlobal;
  std::swap(current, *mode);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned flags) {
  if ((flags & ~(cudaHostAllocPortable | cudaHostAllocMapped)) != 0) {
    return fail(cudaErrorInvalidValue);
  }
  *memory = nullptr;
  if (bytes == 0) return cudaSuccess;
  if (posix_memalign(memory, kHostAlignment, bytes) != 0) return fail(cudaErrorMemoryAllocation);
  emulator::poison(*memory, bytes);

  const auto lock = lock_device();
  pinned_blocks()[reinterpret_cast<uintptr_t>(*memory)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned flags) {
  const auto lock = lock_device();
  if (flags != 0 || !is_pinned(on_host)) return fail(cudaErrorInvalidValue);
  *on_device = on_host;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* memory) {
  if (memory == nullptr) return cudaSuccess;
  const auto lock = lock_device();
  if (pinned_blocks().erase(reinterpret_cast<uintptr_t>(memory)) == 0) {
    return fail(cudaErrorInvalidValue);
  }
  std::free(memory);
  return cudaSuccess;
}
