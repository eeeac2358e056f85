// What an update rule is made of. A rule is a struct with:
//
//   kName        its OptimType value
//   kStates      its states; storage and checkpoints follow from this alone
//   kParameters  its hyper-parameters, in the order of Step::parameters
//   kDecay       the weight decay modes it takes, and whether its formula applies the decay
//   a constructor from Step, which runs once per step
//   formula(row), which runs once per distinct row (see Row in core/row.h). It advances the row's
//     own states, and returns the function that updates some of its Elements. That function is
//     called later, so it captures by value.
#pragma once

#include <array>
#include <cstdint>
#include <limits>

#include "core/dtype.h"

namespace tbe {

enum class Per : uint8_t { kRow, kElement };

struct StateSpec {
  const char* name;
  const char* torch_name;  // what torch.optim calls the same quantity
  Per per;
  bool is_accumulator = false;  // starts at initial_accumulator_value
};

constexpr double kNoLimit = std::numeric_limits<double>::infinity();

// What it means to give a hyper-parameter to an optimizer that does not have it.
enum class IfUnused : uint8_t {
  kWarn,    // it only tunes a formula, and programs pass it whatever the optimizer
  kRefuse,  // a value other than 0 asks for an effect, which would be missing
};

// The one declaration of a hyper-parameter: the modules take it by this name.
struct ParameterSpec {
  const char* name;
  double default_value = 0;
  IfUnused if_unused = IfUnused::kRefuse;
  double limit = kNoLimit;  // valid values are in [0, limit)
};

constexpr ParameterSpec kEps = {"eps", 1e-8, IfUnused::kWarn};

enum class DecayMode : uint8_t { kNone = 0, kL2 = 1, kDecouple = 2, kDecoupleGlobal = 5 };

struct DecaySpec {
  bool in_formula;
  bool l2;
  bool decouple;
  bool decouple_global;
};

constexpr DecaySpec kDecayByMode = {false, true, true, true};

constexpr int kMaxParameters = 6;

struct Step {
  int64_t number;  // t, from 1
  float learning_rate;
  float weight_decay;
  const double* parameters;
};

}  // namespace tbe
