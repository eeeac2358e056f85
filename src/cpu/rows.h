// The calls that change rows outside a step; see Backend for what they compute.
#pragma once

#include "core/backend.h"

namespace tbe::cpu {

void apply_decay(const PendingDecay& pending, Runtime& runtime);

void copy_slots(const SlotCopy& copy);

}  // namespace tbe::cpu
