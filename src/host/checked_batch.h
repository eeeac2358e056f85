#pragma once

#include "core/faults.h"
#include "host/pages.h"
#include "host/team.h"

namespace tbe::host {

// Ids and bags in one task of a lookup.
constexpr int64_t kLookupTaskItems = 2048;

// A batch with offsets that can be trusted. Its indices are checked where they are read.
struct CheckedBatch : BatchView {
  // `scratch` holds the offsets if they need repair or widening.
  CheckedBatch(const Batch& batch, Scratch& scratch);

  // As many of the runtime's threads as this batch is worth.
  [[nodiscard]] Team team(Runtime& runtime) const;

  // Slow, so for a batch that is known to have some. Throws unless the mode repairs them.
  [[nodiscard]] Faults find_faults(BoundsMode mode) const;

  bool has_bad_offsets = false;
};

}  // namespace tbe::host
