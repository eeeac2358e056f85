#pragma once

#include <atomic>

#include "launch.cuh"

namespace tbe::cuda {

// Work on a second stream, beside whatever the caller's stream does until it joins.
class SideWork {
 public:
  // Each has a stream of its own, so that a sort that backward awaits never queues behind a
  // prefetch.
  enum class Urgency : uint8_t { kHigh, kLow };

  explicit SideWork(const Stream& caller, Urgency urgency = Urgency::kHigh);
  SideWork(const SideWork&) = delete;
  SideWork& operator=(const SideWork&) = delete;

  // Selects the device, and joins if nobody has. The allocator knows only the caller's stream, so
  // memory that the work uses must be released after this.
  ~SideWork();

  // Returns the side stream. What is queued on it follows all that the caller has queued so far.
  cudaStream_t fork();

  // Comes after the work is queued. Under a graph capture it joins at once, since the capture may
  // end before anyone else does.
  void end();

  // False for another stream, and if only one of the work and `stream` is in a graph capture.
  [[nodiscard]] bool can_join(const Stream& stream) const;

  // What the caller queues from now on follows the work. The host does not wait.
  void join();

 private:
  int device_;
  cudaStream_t caller_;
  bool is_captured_;
  cudaStream_t side_;
  cudaEvent_t event_ = nullptr;
  std::atomic<bool> is_forked_ = false;
  bool has_ended_ = false;
};

}  // namespace tbe::cuda
