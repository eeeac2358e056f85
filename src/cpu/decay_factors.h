#pragma once

#include "core/global_decay.h"

namespace tbe::cpu {

// Decay factors as the product of two tabulated powers, which saves a call of exp for each id.
class DecayFactors {
 public:
  DecayFactors(const GlobalDecayOptions& options, const Clock& clock) : decay_(options, clock) {
    if (!active()) return;
    const double base = 1 - *clock.learning_rate * options.weight_decay;
    tabulate(tabulate(base, low_), high_);
  }

  [[nodiscard]] TBE_INLINE bool active() const { return decay_.active(); }

  [[nodiscard]] TBE_INLINE int64_t missed_steps(int64_t prev_iter) const {
    return decay_.missed_steps(prev_iter);
  }

  [[nodiscard]] TBE_INLINE float factor(int64_t prev_iter) const {
    const auto missed = static_cast<uint64_t>(missed_steps(prev_iter));
    if (missed >= kDigit * kDigit) return decay_.factor(prev_iter);
    return decay_.bounded(low_[missed % kDigit] * high_[missed / kDigit]);
  }

 private:
  static constexpr uint64_t kDigit = 512;

  // Returns the power after the last one.
  static double tabulate(double base, float* powers) {
    double power = 1;
    for (uint64_t digit = 0; digit < kDigit; ++digit, power *= base) {
      powers[digit] = static_cast<float>(power);
    }
    return power;
  }

  GlobalDecay decay_;
  float low_[kDigit];
  float high_[kDigit];
};

}  // namespace tbe::cpu
