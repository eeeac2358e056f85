// The device that it describes is an H100.
#include "recorder.h"

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>

namespace tbe::recorder {
namespace {

struct State {
  std::map<const void*, std::string> kernel_names;
  std::vector<Call> calls;
  cudaLaunchConfig_t pushed = {};  // by the <<<...>>> of the launch that follows
  LaunchObserver observer = nullptr;
  bool is_capturing = false;
};

// Kernels are registered before main() starts, so this is made at its first use.
State& state() {
  static auto* const instance = new State;
  return *instance;
}

cudaError_t note(Kind kind, const void* stream) {
  state().calls.push_back({kind, stream});
  return cudaSuccess;
}

cudaError_t launch(const void* kernel, void** arguments, dim3 grid, dim3 block,
                   cudaStream_t stream) {
  const std::string& name = state().kernel_names.at(kernel);
  state().calls.push_back({Kind::kKernel, stream, name});
  if (state().observer != nullptr) {
    state().observer(name.c_str(), arguments, static_cast<int>(grid.x), static_cast<int>(block.x),
                     static_cast<int>(block.y));
  }
  return cudaSuccess;
}

template <class T, class Value>
cudaError_t give(T* result, Value value) {
  *result = static_cast<T>(value);
  return cudaSuccess;
}

}  // namespace

std::vector<Call> take_calls() { return std::exchange(state().calls, {}); }

void set_capturing(bool is_capturing) { state().is_capturing = is_capturing; }

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's.
extern "C" {

void tbe_recorder_observe_launches(LaunchObserver observer) { state().observer = observer; }

// What the code that nvcc generates calls.

void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  state().kernel_names[kernel] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  state().pushed = {grid, block, shared, stream, nullptr, 0};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  *grid = state().pushed.gridDim;
  *block = state().pushed.blockDim;
  *shared = state().pushed.dynamicSmemBytes;
  return give(stream, state().pushed.stream);
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  return give(handle, kernel);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t,
                               cudaStream_t stream) {
  return launch(kernel, arguments, grid, block, stream);
}

// What goes on a stream, and what waits for one.

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t stream) {
  return launch(kernel, arguments, grid, block, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  return launch(kernel, arguments, config->gridDim, config->blockDim, config->stream);
}

cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t stream) {
  return note(Kind::kMemset, stream);
}

// Only copies to the host are made, and they give zeros.
cudaError_t cudaMemcpyAsync(void* target, const void*, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  std::memset(target, 0, bytes);
  return note(Kind::kCopy, stream);
}

cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t stream) {
  return note(Kind::kEventRecord, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t, unsigned) {
  return note(Kind::kEventWait, stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return note(Kind::kHostWait, stream); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return note(Kind::kHostWait, nullptr); }

// The rest only has to answer.

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  static char only_its_address;
  return give(stream, static_cast<void*>(&only_its_address));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return give(status,
              state().is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  if (attribute == cudaDevAttrMultiProcessorCount) return give(value, 132);
  if (attribute == cudaDevAttrMaxGridDimX) return give(value, INT32_MAX);
  return cudaErrorInvalidValue;
}

// CUB picks its tuning by this version.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  return give(&attributes->ptxVersion, 90);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return give(blocks, 4);
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  return give(memory, std::malloc(bytes));
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned) {
  return give(on_device, on_host);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -1);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return give(event, nullptr); }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return give(count, 1); }
cudaError_t cudaGetDevice(int* device) { return give(device, 0); }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "the recorder does not know this"; }

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace tbe::recorder
