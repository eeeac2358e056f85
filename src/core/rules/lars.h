#pragma once

#include "core/rules/rule.h"

namespace tbe {

// SGD with momentum, its rate scaled by the lengths of the row and of its gradient.
struct Lars {
  enum State : uint8_t { kVelocity };
  static constexpr const char* kName = "lars_sgd";
  static constexpr std::array kStates = {StateSpec{"momentum1", "momentum_buffer", Per::kElement}};
  static constexpr std::array kParameters = {ParameterSpec{"eta", 0.001, IfUnused::kWarn},
                                             ParameterSpec{"momentum", 0.9}};
  static constexpr DecaySpec kDecay = {/*in_formula=*/true, /*l2=*/true, /*decouple=*/false,
                                       /*decouple_global=*/false};

  float rate;
  float weight_decay;
  float eta;
  float momentum;

  TBE_INLINE explicit Lars(const Step& step)
      : rate(step.learning_rate),
        weight_decay(step.weight_decay),
        eta(static_cast<float>(step.parameters[0])),
        momentum(static_cast<float>(step.parameters[1])) {}

  template <class Row>
  [[nodiscard]] TBE_INLINE auto formula(const Row& row) const {
    const float weight_norm = row.norm([](auto& x) TBE_LAMBDA { return x.weight; });
    const float gradient_norm = row.norm([](auto& x) TBE_LAMBDA { return x.gradient; });
    const float trust = weight_norm == 0 || gradient_norm == 0
                            ? 1
                            : eta * weight_norm / (gradient_norm + weight_decay * weight_norm);
    const float row_rate = rate * trust;
    return [*this, row_rate](auto& x) TBE_LAMBDA {
      x.state[kVelocity] =
          momentum * x.state[kVelocity] + row_rate * (x.gradient + weight_decay * x.weight);
      x.weight -= x.state[kVelocity];
    };
  }
};

}  // namespace tbe
