// The modes that the ops and the module share. Their values are those of the Python enums.
#pragma once

#include <cstdint>

namespace tbe {

enum class PoolingMode : uint8_t { kSum = 0, kMean = 1, kNone = 2 };

enum class BoundsCheckMode : uint8_t {
  kFatal = 0,
  kWarning = 1,
  kIgnore = 2,
  kNone = 3,
  kRaise = 7
};

enum class WeightDecayMode : uint8_t { kNone = 0, kL2 = 1, kDecouple = 2, kDecoupleGlobal = 5 };

}  // namespace tbe
