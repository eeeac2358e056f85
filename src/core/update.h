// One optimizer step: its options, and the constants that all rows share.
#pragma once

#include "core/global_decay.h"
#include "core/rounding.h"
#include "core/rules/rule.h"

namespace tbe {

struct UpdateOptions {
  int rule = 0;  // in UpdateRules
  double parameters[kMaxParameters] = {};
  Clock clock;
  const int64_t* seed = nullptr;  // in the back end's memory; null rounds to the nearest
  DecayMode decay_mode = DecayMode::kNone;
  double weight_decay = 0;
  GlobalDecayOptions global_decay;
  float max_norm = 0;
  bool skips_bad_batch = false;  // for the update of a lookup under BoundsMode::kRaise on a GPU
  // If set, it counts the rows whose summed gradient is not finite, and those stay as they are.
  int64_t* non_finite_rows = nullptr;
};

// What wraps every rule alike.
struct RowPolicy {
  float l2 = 0;      // the share of the weights that joins the gradient
  float shrink = 1;  // what the weights are multiplied by before the rule's step
  float max_norm;
  bool rounds_at_random;
  uint64_t noise_key = 0;
  GlobalDecay global_decay;

  TBE_INLINE RowPolicy(const UpdateOptions& options, bool decay_in_formula)
      : max_norm(options.max_norm),
        rounds_at_random(options.seed != nullptr),
        global_decay(options.global_decay, options.clock) {
    if (rounds_at_random) noise_key = mix(*options.seed, options.clock.step());
    if (decay_in_formula || options.decay_mode == DecayMode::kNone) return;
    if (options.decay_mode == DecayMode::kL2) {
      l2 = static_cast<float>(options.weight_decay);
    } else {
      shrink = static_cast<float>(1 - *options.clock.learning_rate * options.weight_decay);
    }
  }

  [[nodiscard]] TBE_INLINE bool changes_gradient() const { return l2 != 0; }
};

template <class Rule>
struct Update {
  Rule rule;
  RowPolicy policy;

  // Reads the clock, so it is made where the clock lies.
  TBE_INLINE explicit Update(const UpdateOptions& options)
      : rule(Step{options.clock.step(), static_cast<float>(*options.clock.learning_rate),
                  static_cast<float>(options.weight_decay), options.parameters}),
        policy(options, Rule::kDecay.in_formula) {}
};

}  // namespace tbe
