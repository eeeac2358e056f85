#pragma once

#include "core/backend.h"

namespace tbe::cpu {

void bucketize(const Batch& batch, const Bucketing& bucketing, const Buckets& result,
               Runtime& runtime);

}  // namespace tbe::cpu
