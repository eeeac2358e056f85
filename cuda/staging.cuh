#pragma once

#include <memory>

#include "launch.cuh"

namespace tbe::cuda {

// Pinned memory for copies that must not wait for the device. A block is used again once it has
// been dropped and its copies have run. None is ever freed, since that would wait for the device.
class StagingBlock {
 public:
  static std::shared_ptr<StagingBlock> take(const Stream& stream, size_t bytes);

  StagingBlock(int device, size_t bytes);

  [[nodiscard]] char* data() const { return data_; }

  // To be called after its copies have been queued.
  void end_use(const Stream& stream) const;

  // Any thread may call this.
  void wait() const;

 private:
  [[nodiscard]] bool is_idle() const;

  int device_;
  size_t bytes_;
  char* data_ = nullptr;
  cudaEvent_t event_ = nullptr;
};

}  // namespace tbe::cuda
