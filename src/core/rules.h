// The list of update rules, and their declarations as run-time data.
#pragma once

#include <string_view>
#include <vector>

#include "core/rules/adagrad.h"
#include "core/rules/adam.h"
#include "core/rules/ftrl.h"
#include "core/rules/lamb.h"
#include "core/rules/lars.h"
#include "core/rules/rmsprop.h"
#include "core/rules/sgd.h"

namespace tbe {

template <class... Rules>
struct RuleList {
  static constexpr int kCount = sizeof...(Rules);

  // Calls `body` with the Tag of the rule at `index`.
  template <class Body>
  static TBE_INLINE void visit(int index, Body&& body) {
    int position = 0;
    ((position++ == index ? body(Tag<Rules>{}) : void()), ...);
  }
};

// A new rule joins here.
using UpdateRules =
    RuleList<Sgd, Adagrad<Per::kElement>, Adagrad<Per::kRow>, Adam<Per::kElement>, Adam<Per::kRow>,
             Lamb<Per::kElement>, Lamb<Per::kRow>, Lars, Ftrl, Rmsprop>;

struct RuleSpec {
  int index;  // in UpdateRules
  const char* name;
  std::vector<StateSpec> states;
  std::vector<ParameterSpec> parameters;
  DecaySpec decay;

  [[nodiscard]] TBE_EXPORT bool takes(DecayMode mode) const;
};

TBE_EXPORT const std::vector<RuleSpec>& rule_specs();

// Throws, listing the known names, if there is no such rule.
TBE_EXPORT const RuleSpec& find_rule(std::string_view name);

}  // namespace tbe
