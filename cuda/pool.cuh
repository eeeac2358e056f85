// POOL: the kernels of forward.
#pragma once

#include "fault_tally.cuh"
#include "served_rows.cuh"

namespace tbe::cuda {

// The usual segment has only whole, aligned vectors, in a table whose rows can be counted in 32
// bits, and its kernels are compiled for that. Any other moves narrow vectors and tests each
// access.
enum class Vectors : uint8_t { kWhole, kNarrow };

// The warps of one kernel. Each of its segments has whole warps, from first_warps[segment] on; the
// other kernel's segments have none.
struct Shares {
  const uint32_t* first_warps = nullptr;
  int64_t warps = 0;
};

// Shares a batch out among threads, and launches the kernels that suit it.
class Pooler {
 public:
  Pooler(const Batch& batch, Scratch& scratch);

  void launch(const Stream& stream, const BatchView& view, const ReadOptions& read,
              const FaultReport& report) const;

 private:
  void share_out(Vectors vectors, Shares& shares, Scratch& scratch) const;

  const Batch& batch_;
  ServedRowFinder finder_;
  bool has_short_bags_;
  Shares whole_;
  Shares narrow_;
};

}  // namespace tbe::cuda
