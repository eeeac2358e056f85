#include "ops/options.h"

#include "core/errors.h"

namespace tbe::ops {
namespace {

double checked(const ParameterSpec& spec, double value) {
  require(0 <= value && value < spec.limit, spec.name, " is ", value, "; allowed is [0, ",
          spec.limit, ")");
  return value;
}

GlobalDecayOptions global_decay(bool enabled, const DecayArguments& decay) {
  require(decay.start_iter >= 0, "start_iter is ", decay.start_iter, "; it cannot be negative");
  require(0 <= decay.lower_bound && decay.lower_bound <= 1, "lower_bound is ", decay.lower_bound,
          "; allowed is [0, 1]");
  return {enabled, checked({"weight_decay"}, decay.weight_decay), decay.start_iter,
          decay.lower_bound};
}

}  // namespace

ReadOptions read_options(const Call& call, const std::optional<Tensor>& learning_rate,
                         const std::optional<Tensor>& step, const DecayArguments& decay) {
  require(learning_rate.has_value() == step.has_value(),
          "global weight decay needs both learning_rate and step");
  require(step || (decay.weight_decay == 0 && decay.start_iter == 0 && decay.lower_bound == 0),
          "weight_decay, start_iter and lower_bound need learning_rate and step");
  if (!learning_rate || !step) return {};
  return {global_decay(true, decay), call.clock(*learning_rate, *step)};
}

BoundsCheck bounds_check(const Call& call, int64_t mode, const std::optional<Tensor>& counter) {
  if (bounds_mode(mode) != BoundsMode::kWarn) return {bounds_mode(mode)};
  if (!counter) refuse("bounds_check_mode WARNING needs bounds_check_warning");
  return {BoundsMode::kWarn,
          static_cast<int64_t*>(
              scalar_address("bounds_check_warning", *counter, ScalarType::Long, call.device()))};
}

float clipping_limit(std::optional<double> max_gradient) {
  return max_gradient ? static_cast<float>(checked({"max_gradient"}, *max_gradient)) : kNoClipping;
}

DecayMode decay_mode(const RuleSpec& rule, int64_t mode) {
  const auto result = static_cast<DecayMode>(mode);
  require(static_cast<int64_t>(result) == mode && rule.takes(result), "optimizer ", rule.name,
          " does not take weight_decay_mode ", mode);
  return result;
}

UpdateOptions update_options(const RuleSpec& rule, const std::vector<double>& parameters,
                             DecayMode mode, const DecayArguments& decay, double max_norm) {
  require(parameters.size() == rule.parameters.size(), "optimizer ", rule.name, " takes ",
          rule.parameters.size(), " parameters, not ", parameters.size());
  UpdateOptions options;
  options.rule = rule.index;
  for (size_t i = 0; i < parameters.size(); ++i) {
    options.parameters[i] = checked(rule.parameters[i], parameters[i]);
  }
  options.decay_mode = mode;
  options.weight_decay = decay.weight_decay;
  options.global_decay = global_decay(mode == DecayMode::kDecoupleGlobal, decay);
  options.max_norm = static_cast<float>(checked({"max_norm"}, max_norm));
  return options;
}

}  // namespace tbe::ops
