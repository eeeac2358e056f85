#include "core/faults.h"

#include "core/errors.h"

namespace tbe {

BoundsMode bounds_mode(int64_t mode) {
  constexpr BoundsMode kModes[] = {BoundsMode::kFatal,  BoundsMode::kWarn,   BoundsMode::kIgnore,
                                   BoundsMode::kIgnore, BoundsMode::kIgnore, BoundsMode::kWarn,
                                   BoundsMode::kFatal,  BoundsMode::kRaise};
  require(0 <= mode && mode < static_cast<int64_t>(std::size(kModes)), "bounds_check_mode is ",
          mode, "; allowed are 0 to ", std::size(kModes) - 1);
  return kModes[mode];
}

std::string describe(const Fault& fault) {
  if (fault.feature < 0) {
    return concatenate("offset ", fault.value, " is outside the valid range: a batch without bags ",
                       "has the offsets [0] and no indices, and this one has ", fault.low);
  }
  const int64_t value = fault.value == kMinusOneKey ? -1 : fault.value;
  return concatenate(fault.is_offset ? "offset " : "index ", value, " at position ", fault.position,
                     " (feature ", fault.feature, ", table ", fault.table,
                     ") is outside the valid range [", fault.low, ", ", fault.high,
                     fault.is_offset ? "]" : ")");
}

std::string warning_about(const Fault& fault) {
  return describe(fault) +
         ". Bad indices read and train row 0, and bad offsets are clamped; further cases are only "
         "counted, in bounds_check_warning.";
}

}  // namespace tbe
