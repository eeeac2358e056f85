// The calls that read a batch's ids but no rows; see Backend for what they compute.
#pragma once

#include "core/backend.h"

namespace tbe::cpu {

Faults repair(const Batch& batch, bool reports_faults, const RepairedIds& result);

void bucketize(const Batch& batch, const RowSharding& sharding, const Buckets& result);

}  // namespace tbe::cpu
