#pragma once

#include <torch/csrc/stable/accelerator.h>

#include "core/backend.h"
#include "ops/tensors.h"

namespace tbe::ops {

// Torch's threads, current stream, allocator and warnings. Makes `device` current while it lives.
class TorchRuntime final : public Runtime {
 public:
  explicit TorchRuntime(const Device& device);

  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] const Backend& backend() const;

  [[nodiscard]] int thread_count() const override;
  void run_workers(int workers, const std::function<void(int)>& work) override;
  [[nodiscard]] int device_index() const override;
  [[nodiscard]] void* stream() const override;
  std::shared_ptr<void> allocate_scratch(size_t bytes) override;
  void warn(const std::string& message) override;

 private:
  Device device_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
};

}  // namespace tbe::ops
