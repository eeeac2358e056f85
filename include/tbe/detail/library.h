// All that the headers call in the shared libraries, other than through torch's dispatcher.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace tbe::detail {

struct StateDeclaration {
  std::string name;
  bool per_row = false;
  bool is_accumulator = false;  // starts at initial_accumulator_value
};

struct ParameterDeclaration {
  std::string name;
  double default_value = 0;
};

struct RuleDeclaration {
  std::vector<StateDeclaration> states;
  std::vector<ParameterDeclaration> parameters;
  bool decay_in_formula = false;  // uses weight_decay whatever the mode
};

// Throws, listing the known names, if there is no such update rule.
RuleDeclaration declaration_of(const std::string& optimizer);

// As the first rule that has a hyper-parameter of that name declares it. Throws if none has.
double default_of(const std::string& hyper_parameter);

// For host memory that has not been touched yet.
void prefer_huge_pages(void* address, size_t bytes);

// Does nothing, but lies in libtbe. That library registers the ops as it loads, and a linker
// drops it from a program that names none of its symbols.
void keep_ops_linked();

}  // namespace tbe::detail
#pragma GCC visibility pop
