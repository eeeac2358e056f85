// Reads OptimizerOptions against the declaration of an update rule. The ops check the ranges.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "tbe/detail/quantity.h"
#include "tbe/ops.h"

namespace tbe::detail {

inline bool is_fused(const OptimizerOptions& options) { return options.name != "none"; }

inline RuleDeclaration rule_of(const OptimizerOptions& options) {
  return is_fused(options) ? declaration_of(options.name) : RuleDeclaration{};
}

// Those that were given: by name, or in a field of their own that was changed.
inline std::map<std::string, double> given_hyper_parameters(const OptimizerOptions& options) {
  const std::map<std::string, double> fields = {
      {"eps", options.eps},        {"beta1", options.beta1},       {"beta2", options.beta2},
      {"eta", options.eta},        {"momentum", options.momentum}, {"ftrl_l1", options.ftrl_l1},
      {"ftrl_l2", options.ftrl_l2}};
  std::map<std::string, double> given = options.hyper_parameters;
  for (const auto& [name, value] : fields) {
    TORCH_CHECK_VALUE(value == default_of(name) || given.emplace(name, value).second, name,
                      " is given both as a field and in hyper_parameters");
  }
  return given;
}

inline void refuse_unused(const OptimizerOptions& options, const RuleDeclaration& rule) {
  const auto require = [&](bool is_used_or_default, const std::string& option) {
    TORCH_CHECK_VALUE(is_used_or_default, option, " has no effect with optimizer ", options.name);
  };
  const auto any_state = [&](auto&& test) {
    return std::any_of(rule.states.begin(), rule.states.end(), test);
  };

  for (const auto& entry : given_hyper_parameters(options)) {
    require(std::any_of(rule.parameters.begin(), rule.parameters.end(),
                        [&](const auto& parameter) { return parameter.name == entry.first; }),
            entry.first);
  }
  for (const auto& entry : options.state_dtypes) {
    require(any_state([&](const auto& state) { return state.name == entry.first; }),
            "state_dtypes[" + entry.first + "]");
  }
  require(any_state([](const auto& state) { return state.is_accumulator; }) ||
              options.initial_accumulator_value == 0,
          "initial_accumulator_value");

  const bool has_mode = options.weight_decay_mode != WeightDecayMode::kNone;
  require(is_fused(options) || !has_mode, "weight_decay_mode");
  require(is_fused(options) || options.max_norm == 0, "max_norm");
  TORCH_CHECK_VALUE(has_mode || rule.decay_in_formula || options.weight_decay == 0,
                    "weight_decay has no effect: weight_decay_mode is kNone");
  TORCH_CHECK_VALUE(options.weight_decay_mode == WeightDecayMode::kDecoupleGlobal ||
                        (options.start_iter == 0 && options.lower_bound == 0),
                    "start_iter and lower_bound need weight_decay_mode kDecoupleGlobal");
}

inline double non_negative(double value, const char* name) {
  TORCH_CHECK_VALUE(0 <= value && value < std::numeric_limits<double>::infinity(), name, " is ",
                    value, "; allowed is [0, inf)");
  return value;
}

// The weights, the rule's states and, under global weight decay, prev_iter.
inline std::vector<Quantity> declare_quantities(at::ScalarType weights_dtype,
                                                const OptimizerOptions& options,
                                                const RuleDeclaration& rule) {
  const double accumulator =
      non_negative(options.initial_accumulator_value, "initial_accumulator_value");
  std::vector<Quantity> quantities = {{"weights", weights_dtype}};
  for (const StateDeclaration& state : rule.states) {
    const auto chosen = options.state_dtypes.find(state.name);
    const auto dtype = chosen == options.state_dtypes.end() ? at::kFloat : chosen->second;
    quantities.push_back(
        {state.name, dtype, state.per_row, state.is_accumulator ? accumulator : 0});
  }
  if (options.weight_decay_mode == WeightDecayMode::kDecoupleGlobal) {
    quantities.push_back({"prev_iter", at::kLong, /*per_row=*/true});
  }
  return quantities;
}

// All but the tensors.
inline ops::UpdateOptions update_options(const OptimizerOptions& options,
                                         const RuleDeclaration& rule) {
  ops::UpdateOptions update;
  update.optimizer = options.name;
  auto values = given_hyper_parameters(options);
  for (const auto& [name, default_value] : rule.parameters) {
    update.parameters.push_back(values.emplace(name, default_value).first->second);
  }
  update.max_norm = options.max_norm;
  update.weight_decay_mode = options.weight_decay_mode;
  update.decay = {options.weight_decay, options.start_iter, options.lower_bound};
  return update;
}

}  // namespace tbe::detail
