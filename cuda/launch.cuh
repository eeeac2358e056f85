// The one way to launch a kernel, and how its threads find their work.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "core/backend.h"
#include "core/errors.h"
#include "tuning.cuh"

namespace tbe::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or CUB would report this error again, as its own
  throw std::runtime_error(
      concatenate("CUDA failed to ", action, ": ", cudaGetErrorString(status)));
}

struct BlockShape {
  int threads = kBlockThreads;
  int shared_bytes = 0;
};

// While it lives, this thread may make calls that a graph capture would otherwise forbid.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// The stream of one call. Only wait() and read() wait for the device.
class Stream {
 public:
  explicit Stream(Runtime& runtime)
      : runtime_(runtime), handle_(static_cast<cudaStream_t>(runtime.stream())) {
    // Torch's device guard may leave a new thread without a current context.
    check(cudaSetDevice(device()), "select the device");
    check(cudaDeviceGetAttribute(&processors_, cudaDevAttrMultiProcessorCount, device()),
          "count the multiprocessors");
  }

  // The same call, queuing on another stream. Scratch still belongs to the caller's.
  [[nodiscard]] Stream on(cudaStream_t other) const {
    Stream stream = *this;
    stream.handle_ = other;
    return stream;
  }

  [[nodiscard]] int device() const { return runtime_.device_index(); }
  [[nodiscard]] cudaStream_t handle() const { return handle_; }
  [[nodiscard]] Runtime& runtime() const { return runtime_; }

  [[nodiscard]] bool is_capturing() const {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(handle_, &status), "query the stream");
    return status != cudaStreamCaptureStatusNone;
  }

  // How many of `items` each warp should take: `most`, or fewer if the device would not be full.
  // It is a power of two from `least` to `most`.
  [[nodiscard]] int items_per_warp(int64_t items, int least, int most) const {
    const int64_t warps = int64_t{processors_} * kWarpsToFillProcessor;
    while (most > least && items < most * warps) most /= 2;
    return most;
  }

  // Starts at least `threads` threads. 2^31 warps are more than any batch that fits in memory
  // needs, so no kernel has to loop over its grid.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), int64_t threads, BlockShape block,
              const Arguments&... arguments) const {
    if (threads == 0) return;
    require(threads / kWarpSize < INT32_MAX, "this batch needs ", threads,
            " threads, which is more than CUDA can start");
    cudaLaunchConfig_t config = {};
    config.gridDim = static_cast<unsigned>(divide_up(threads, block.threads));
    config.blockDim = block.threads;
    config.dynamicSmemBytes = block.shared_bytes;
    config.stream = handle_;
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
  }

  // Either side may be in host memory, which must then stay as it is until wait().
  template <class T>
  void copy(T* target, const T* source, int64_t count) const {
    check(cudaMemcpyAsync(target, source, count * sizeof(T), cudaMemcpyDefault, handle_), "copy");
  }

  template <class T>
  void fill_bytes(T* target, int byte, int64_t count) const {
    if (count > 0) check(cudaMemsetAsync(target, byte, count * sizeof(T), handle_), "fill memory");
  }

  // `cause` is what the error names if the stream is being captured.
  void wait(const char* cause) const {
    require_no_capture(cause);
    check(cudaStreamSynchronize(handle_), "finish its work");
  }

  template <class T>
  [[nodiscard]] T read(const T* on_device, const char* cause) const {
    require_no_capture(cause);
    T value = {};
    copy(&value, on_device, 1);
    wait(cause);
    return value;
  }

 private:
  void require_no_capture(const char* cause) const {
    require(!is_capturing(), cause,
            " waits for the device, so it cannot be captured in a CUDA graph");
  }

  Runtime& runtime_;
  cudaStream_t handle_;
  int processors_ = 0;
};

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

__device__ __forceinline__ int warp_in_block() { return static_cast<int>(threadIdx.x / kWarpSize); }

__device__ __forceinline__ int64_t thread_index() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ int64_t thread_count() {
  return static_cast<int64_t>(gridDim.x) * blockDim.x;
}

// The same in all lanes of a warp, so a test of it keeps the warp together.
__device__ __forceinline__ unsigned warp_index() {
  return blockIdx.x * (blockDim.x / kWarpSize) + warp_in_block();
}

}  // namespace tbe::cuda
