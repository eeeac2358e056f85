#pragma once

#include "core/rules/rule.h"

namespace tbe {

// FTRL-Proximal (McMahan et al., 2013), with eps as its beta. The linear term is kept multiplied
// by the rate, so that the rate may change or be zero.
struct Ftrl {
  enum State : uint8_t { kLinear, kSquares };
  static constexpr const char* kName = "ftrl";
  static constexpr std::array kStates = {StateSpec{"momentum1", "linear", Per::kElement},
                                         StateSpec{"momentum2", "sum", Per::kElement, true}};
  static constexpr std::array kParameters = {kEps, ParameterSpec{"ftrl_l1"},
                                             ParameterSpec{"ftrl_l2"}};
  static constexpr DecaySpec kDecay = {/*in_formula=*/false, /*l2=*/true, /*decouple=*/false,
                                       /*decouple_global=*/false};

  float rate;
  float threshold;
  float damping;

  TBE_INLINE explicit Ftrl(const Step& step)
      : rate(step.learning_rate),
        threshold(static_cast<float>(rate * step.parameters[1])),
        damping(static_cast<float>(step.parameters[0] + rate * step.parameters[2])) {}

  template <class Row>
  [[nodiscard]] TBE_INLINE auto formula(const Row& /*row*/) const {
    return [*this](auto& x) TBE_LAMBDA {
      const auto old_root = square_root(x.state[kSquares]);
      x.state[kSquares] += x.gradient * x.gradient;
      const auto root = square_root(x.state[kSquares]);
      x.state[kLinear] += rate * x.gradient - (root - old_root) * x.weight;
      x.weight = (clip(x.state[kLinear], threshold) - x.state[kLinear]) / (root + damping);
    };
  }
};

}  // namespace tbe
