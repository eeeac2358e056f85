// The part of tbe/detail/library.h that needs no torch.
#include "tbe/detail/library.h"

#include "core/errors.h"
#include "core/rules.h"
#include "host/pages.h"

namespace tbe::detail {

RuleDeclaration declaration_of(const std::string& optimizer) {
  const RuleSpec& rule = find_rule(optimizer);
  RuleDeclaration declaration;
  for (const StateSpec& state : rule.states) {
    declaration.states.push_back({state.name, state.per == Per::kRow, state.is_accumulator});
  }
  for (const ParameterSpec& spec : rule.parameters) {
    declaration.parameters.push_back({spec.name, spec.default_value});
  }
  declaration.decay_in_formula = rule.decay.in_formula;
  return declaration;
}

double default_of(const std::string& hyper_parameter) {
  for (const RuleSpec& rule : rule_specs()) {
    for (const ParameterSpec& spec : rule.parameters) {
      if (hyper_parameter == spec.name) return spec.default_value;
    }
  }
  refuse("no optimizer has the hyper-parameter '", hyper_parameter, "'");
}

void prefer_huge_pages(void* address, size_t bytes) { host::prefer_huge_pages(address, bytes); }

}  // namespace tbe::detail
