#pragma once

#include "core/rules/rule.h"

namespace tbe {

// Adam with decoupled weight decay, with a second moment per element or one for the whole row.
template <Per kPer>
struct Adam {
  enum State : uint8_t { kMean, kSquares };
  static constexpr const char* kName = kPer == Per::kRow ? "partial_row_wise_adam" : "adam";
  static constexpr std::array kStates = {StateSpec{"momentum1", "exp_avg", Per::kElement},
                                         StateSpec{"momentum2", "exp_avg_sq", kPer}};
  static constexpr std::array kParameters = {kEps, ParameterSpec{"beta1", 0.9, IfUnused::kWarn, 1},
                                             ParameterSpec{"beta2", 0.999, IfUnused::kWarn, 1}};
  static constexpr DecaySpec kDecay = {/*in_formula=*/true, /*l2=*/false, /*decouple=*/true,
                                       /*decouple_global=*/true};

  struct MovingAverage {
    float keep;
    float take;
    float unbias;

    TBE_INLINE MovingAverage(double beta, int64_t step)
        : keep(static_cast<float>(beta)),
          take(static_cast<float>(1 - beta)),
          unbias(static_cast<float>(-1 / expm1(static_cast<double>(step) * log(beta)))) {}

    template <class V>
    [[nodiscard]] TBE_INLINE V next(const V& average, const V& sample) const {
      return keep * average + take * sample;
    }
  };

  float rate;
  float weight_decay;
  float eps;
  MovingAverage mean;
  MovingAverage squares;

  TBE_INLINE explicit Adam(const Step& step)
      : rate(step.learning_rate),
        weight_decay(step.weight_decay),
        eps(static_cast<float>(step.parameters[0])),
        mean(step.parameters[1], step.number),
        squares(step.parameters[2], step.number) {}

  template <class Row>
  [[nodiscard]] TBE_INLINE auto formula(const Row& row) const {
    return step_along(directions(row), rate);
  }

  template <class Direction>
  static TBE_INLINE auto step_along(const Direction& direction, float rate) {
    return [=](auto& x) TBE_LAMBDA { x.weight -= rate * direction(x); };
  }

  // Advances the row's own state, and returns the function that advances the states of some
  // elements and gives the direction in which their weights move.
  template <class Row>
  [[nodiscard]] TBE_INLINE auto directions(const Row& row) const {
    float row_scale = 0;
    if constexpr (kPer == Per::kRow) {
      const float average = squares.next(row.state(kSquares), row.mean_square_gradient());
      row.set_state(kSquares, average);
      row_scale = scale(average);
    }
    return [*this, row_scale](auto& x) TBE_LAMBDA {
      x.state[kMean] = mean.next(x.state[kMean], x.gradient);
      if constexpr (kPer == Per::kRow) {
        return row_scale * x.state[kMean] + weight_decay * x.weight;
      } else {
        x.state[kSquares] = squares.next(x.state[kSquares], x.gradient * x.gradient);
        return scale(x.state[kSquares]) * x.state[kMean] + weight_decay * x.weight;
      }
    };
  }

  template <class V>
  [[nodiscard]] TBE_INLINE V scale(const V& average_square) const {
    return mean.unbias / (square_root(squares.unbias * average_square) + eps);
  }
};

}  // namespace tbe
