#pragma once

#include "core/backend.h"

namespace tbe::cpu {

void pack_features(const std::vector<FeatureIds>& features, Runtime& runtime);

}  // namespace tbe::cpu
