#include "ops/runtime.h"

#include <dlfcn.h>

#include <cfenv>

#include "backends.h"
#include "core/errors.h"

namespace tbe::ops {

namespace {

std::unique_ptr<Runtime> make_runtime(std::optional<int> gpu) {
  return std::make_unique<TorchRuntime>(gpu ? Device(torch::headeronly::DeviceType::CUDA, *gpu)
                                            : cpu_device());
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const RuntimeFactory kFactory = runtime_factory() = make_runtime;

}  // namespace

TorchRuntime::TorchRuntime(const Device& device) : device_(device) {
  if (device.is_cuda()) guard_.emplace(device.index());
}

const Backend& TorchRuntime::backend() const {
  return device_.is_cuda() ? backend_for_cuda_tensors() : backend_for_cpu_tensors();
}

int TorchRuntime::thread_count() const {
  return static_cast<int>(torch::stable::get_num_threads());
}

void TorchRuntime::run_workers(int workers, const std::function<void(int)>& work) {
  // torch.set_flush_denormal reaches only its caller, and results may not depend on the thread.
  std::fenv_t callers;
  std::fegetenv(&callers);
  torch::stable::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    for (int64_t worker = begin; worker < end; ++worker) work(static_cast<int>(worker));
    std::fesetenv(&own);
  });
}

int TorchRuntime::device_index() const { return device_.is_cuda() ? device_.index() : 0; }

void* TorchRuntime::stream() const {
  if (!device_.is_cuda()) return nullptr;
  // Looked up at run time, so that this library also loads beside a torch without CUDA.
  using GetStream = AOTITorchError (*)(int32_t, void**);
  static const auto get_stream = reinterpret_cast<GetStream>(dlsym(
      dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  require(get_stream != nullptr, "this build of torch has no CUDA streams");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get_stream(device_.index(), &stream));
  return stream;
}

// Torch's allocator reuses a freed block only for later work on the same stream, so the scratch
// may be dropped as soon as the kernels are queued.
std::shared_ptr<void> TorchRuntime::allocate_scratch(size_t bytes) {
  const auto tensor =
      std::make_shared<Tensor>(allocate({static_cast<int64_t>(bytes)}, ScalarType::Byte, device_));
  return {tensor, tensor->mutable_data_ptr()};
}

void TorchRuntime::warn(const std::string& message) {
  aoti_torch_warn("lookup", "torch_tbe", 0, message.c_str());
}

}  // namespace tbe::ops
