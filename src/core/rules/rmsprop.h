#pragma once

#include "core/rules/rule.h"

namespace tbe {

// RMSprop: Adagrad with a moving average of the squared gradients in place of their sum.
struct Rmsprop {
  enum State : uint8_t { kSquares };
  static constexpr const char* kName = "rmsprop";
  static constexpr std::array kStates = {StateSpec{"momentum1", "square_avg", Per::kElement}};
  static constexpr std::array kParameters = {
      kEps, ParameterSpec{"alpha", /*default_value=*/0.99, IfUnused::kWarn, /*limit=*/1}};
  static constexpr DecaySpec kDecay = kDecayByMode;

  float rate;
  float eps;
  float alpha;
  float one_minus_alpha;

  TBE_INLINE explicit Rmsprop(const Step& step)
      : rate(step.learning_rate),
        eps(static_cast<float>(step.parameters[0])),
        alpha(static_cast<float>(step.parameters[1])),
        one_minus_alpha(static_cast<float>(1 - step.parameters[1])) {}

  template <class Row>
  [[nodiscard]] TBE_INLINE auto formula(const Row& /*row*/) const {
    return [*this](auto& x) TBE_LAMBDA {
      x.state[kSquares] = alpha * x.state[kSquares] + one_minus_alpha * x.gradient * x.gradient;
      x.weight -= rate * x.gradient / (square_root(x.state[kSquares]) + eps);
    };
  }
};

}  // namespace tbe
