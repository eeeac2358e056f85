#include "ops/options.h"

#include <cmath>

#include "core/errors.h"
#include "core/size_limits.h"

namespace tbe::ops {
namespace {

double checked(const ParameterSpec& spec, double value) {
  require(0 <= value && value < spec.limit, spec.name, " is ", value, "; allowed is [0, ",
          spec.limit, ")");
  return value;
}

}  // namespace

Clock read_clock(const Tensor& learning_rate, const Tensor& step, const Device& device) {
  const Clock clock = {
      static_cast<const double*>(
          scalar_address("learning_rate", learning_rate, ScalarType::Double, device)),
      static_cast<int64_t*>(scalar_address("step", step, ScalarType::Long, device))};
  if (device.is_cpu()) {  // to read a GPU's would be to wait for it
    require(0 <= *clock.learning_rate && std::isfinite(*clock.learning_rate), "learning_rate is ",
            *clock.learning_rate, "; allowed is [0, inf)");
    require(0 <= *clock.updates && *clock.updates <= kMaxUpdates, "step is ", *clock.updates,
            "; allowed are 0 to ", kMaxUpdates);
  }
  return clock;
}

const int64_t* read_seed(const std::optional<Tensor>& seed, const Device& device) {
  if (!seed) return nullptr;
  return static_cast<int64_t*>(scalar_address("seed", *seed, ScalarType::Long, device));
}

GlobalDecayOptions global_decay(bool enabled, const DecayArguments& decay) {
  require(decay.start_iter >= 0, "start_iter is ", decay.start_iter, "; it cannot be negative");
  require(0 <= decay.lower_bound && decay.lower_bound <= 1, "lower_bound is ", decay.lower_bound,
          "; allowed is [0, 1]");
  return {enabled, checked({"weight_decay"}, decay.weight_decay), decay.start_iter,
          decay.lower_bound};
}

ReadOptions read_options(const Call& call, const std::optional<Tensor>& learning_rate,
                         const std::optional<Tensor>& step, const DecayArguments& decay) {
  require(learning_rate.has_value() == step.has_value(),
          "global weight decay needs both learning_rate and step");
  require(step || (decay.weight_decay == 0 && decay.start_iter == 0 && decay.lower_bound == 0),
          "weight_decay, start_iter and lower_bound need learning_rate and step");
  if (!learning_rate || !step) return {};
  return {global_decay(true, decay), read_clock(*learning_rate, *step, call.device())};
}

BoundsCheck bounds_check(const Device& device, int64_t mode, const std::optional<Tensor>& counter) {
  if (bounds_mode(mode) != BoundsMode::kWarn) return {bounds_mode(mode)};
  if (!counter) refuse("bounds_check_mode WARNING needs bounds_check_warning");
  return {BoundsMode::kWarn, static_cast<int64_t*>(scalar_address("bounds_check_warning", *counter,
                                                                  ScalarType::Long, device))};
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
