#pragma once

#include "core/backend.h"

namespace tbe::cpu {

Faults repair(const Batch& batch, bool reports_faults, const RepairedIds& result);

}  // namespace tbe::cpu
