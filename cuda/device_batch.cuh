#pragma once

#include "core/batch_view.h"
#include "fault_tally.cuh"
#include "scratch.cuh"

namespace tbe::cuda {

// A batch on the device: its tables and segments, and its offsets repaired into a copy, so that no
// later kernel has to distrust them.
class DeviceBatch {
 public:
  DeviceBatch(const Batch& batch, Scratch& scratch);

  // Fills the view, and all other uploads of the allocated `scratch`. On the way it counts the bad
  // offsets and saves the learning rate, if it is given those.
  void send(const Stream& stream, const Scratch& scratch, FaultTally* tally = nullptr,
            const SavedRate& rate = {}) const;

  [[nodiscard]] const BatchView& view() const { return view_; }

  // The row stride in the view's segments. A gradient that comes later may have another.
  [[nodiscard]] int64_t output_stride() const { return output_stride_; }

  // The offsets are repaired in tiles of equal length, a warp to each.
  struct Tiles {
    int64_t length;
    int count;
    int* maxima;
  };

 private:
  BatchView view_;
  int64_t output_stride_;
  Tiles tiles_ = {};
};

// Fills the uploads of an allocated `scratch`, for a call that has no batch.
void send_uploads(const Stream& stream, const Scratch& scratch);

}  // namespace tbe::cuda
