#pragma once

#include "core/rules/rule.h"

namespace tbe {

// Adagrad, with a sum of squared gradients per element or one for the whole row.
template <Per kPer>
struct Adagrad {
  enum State : uint8_t { kSquares };
  static constexpr const char* kName =
      kPer == Per::kRow ? "exact_row_wise_adagrad" : "exact_adagrad";
  static constexpr std::array kStates = {StateSpec{"momentum1", "sum", kPer, true}};
  static constexpr std::array kParameters = {kEps};
  static constexpr DecaySpec kDecay = kDecayByMode;

  float rate;
  float eps;

  TBE_INLINE explicit Adagrad(const Step& step)
      : rate(step.learning_rate), eps(static_cast<float>(step.parameters[0])) {}

  template <class Row>
  [[nodiscard]] TBE_INLINE auto formula(const Row& row) const {
    if constexpr (kPer == Per::kRow) {
      const float squares = row.state(kSquares) + row.mean_square_gradient();
      row.set_state(kSquares, squares);
      const float row_rate = rate / (square_root(squares) + eps);
      return [row_rate](auto& x) TBE_LAMBDA { x.weight -= row_rate * x.gradient; };
    } else {
      return [*this](auto& x) TBE_LAMBDA {
        x.state[kSquares] += x.gradient * x.gradient;
        x.weight -= rate * x.gradient / (square_root(x.state[kSquares]) + eps);
      };
    }
  }
};

}  // namespace tbe
