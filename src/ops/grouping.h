// Carries a back end's Grouping from forward to backward, behind a small tensor on the host.
#pragma once

#include "ops/call.h"

namespace tbe::ops {

// Drops work that was started on that device, and leaves the current device as it is.
void drop_work(std::unique_ptr<StartedWork> work, const Device& device);

// The grouping lives as long as the tensor's memory.
Tensor grouping_handle(const Call& lookup, std::unique_ptr<Grouping> grouping);

// Null if `call` differs from the lookup in anything that the grouping depends on, except the
// values of the ids: for example, if the tables have moved. Throws if `handle` is not one.
Grouping* find_grouping(const Tensor& handle, const Call& call);

}  // namespace tbe::ops
