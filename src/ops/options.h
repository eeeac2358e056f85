// Validates the ops' scalar arguments, and turns them into a back end's options.
#pragma once

#include "core/rules.h"
#include "ops/call.h"

namespace tbe::ops {

struct DecayArguments {
  double weight_decay;
  int64_t start_iter;
  double lower_bound;
};

Clock read_clock(const Tensor& learning_rate, const Tensor& step, const Device& device);

const int64_t* read_seed(const std::optional<Tensor>& seed, const Device& device);

GlobalDecayOptions global_decay(bool enabled, const DecayArguments& decay);

// Rows are read with global weight decay if `step` is given.
ReadOptions read_options(const Call& call, const std::optional<Tensor>& learning_rate,
                         const std::optional<Tensor>& step, const DecayArguments& decay);

BoundsCheck bounds_check(const Device& device, int64_t mode, const std::optional<Tensor>& counter);

float clipping_limit(std::optional<double> max_gradient);

DecayMode decay_mode(const RuleSpec& rule, int64_t mode);

// All but the clock and the seed.
UpdateOptions update_options(const RuleSpec& rule, const std::vector<double>& parameters,
                             DecayMode mode, const DecayArguments& decay, double max_norm);

}  // namespace tbe::ops
