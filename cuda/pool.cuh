// POOL: the kernels of forward.
#pragma once

#include "fault_tally.cuh"
#include "scratch.cuh"

namespace tbe::cuda {

// Shares a batch out among threads, and launches the kernel that suits it.
class Pooler {
 public:
  Pooler(const Batch& batch, Scratch& scratch);

  void launch(const Stream& stream, const BatchView& view, const ReadOptions& read,
              const FaultReport& report) const;

  // Each segment has whole warps, from first_warps[segment] on.
  struct Shares {
    const uint32_t* first_warps;
    int64_t warps;
  };

 private:
  template <class Reader>
  void launch_with(const Stream& stream, const BatchView& view, const ReadOptions& read,
                   const FaultReport& report) const;

  const Batch& batch_;
  bool is_usual_;
  bool has_short_bags_;
  Shares shares_ = {};
};

}  // namespace tbe::cuda
