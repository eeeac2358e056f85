#pragma once

#include "fault_tally.cuh"
#include "scratch.cuh"

namespace tbe::cuda {

// The host's half of the bounds check. No kernel ever traps on bad input, so the context stays
// usable.
class BoundsChecker {
 public:
  // Under kRaise, it throws the error of an earlier batch of these tables.
  BoundsChecker(const BoundsCheck& check, const Batch& batch, Scratch& scratch);

  // Null if bad input is repaired in silence.
  [[nodiscard]] FaultTally* tally() const { return tally_; }

  // Counts the bad indices, for a call in which no other kernel does.
  void count_bad_indices(const Stream& stream, const BatchView& batch) const;

  [[nodiscard]] FaultReport report() const;

  // Comes after the kernel that sends the report. Under kFatal, waits for it and throws. Under
  // kWarn it never waits: the warning comes from the first call after the device got there.
  void finish(const Stream& stream) const;

 private:
  BoundsCheck check_;
  FaultTally* tally_ = nullptr;
  Mailbox* mailbox_ = nullptr;
};

}  // namespace tbe::cuda
