// A row as an update rule sees it, on either back end. Weight decay, max_norm and rounding
// happen here, once for all rules.
//
// A back end supplies Lanes, the SIMD lanes or warp lanes that work on the row:
//
//   Vector                 the floats that are processed at once
//   for_each_slice(body)   calls body(slice) for each Vector's worth of columns, with
//     slice.gradient(), slice.set_gradient(vector), slice.read(quantity, row),
//     slice.store(row, vector), slice.mask(vector) and slice.round_at_random(vector, noise, type)
//   read(quantity, value)  a state that the row has once
//   total(vector)          adds up in a fixed order, and gives every lane the same sum
//   once(body)             calls body() in one lane, after all lanes got there
//
// Quantity 0 is the weights, and the states follow. A read names its quantity as well as its
// address, so that a back end that has fetched the row already can answer from registers.
#pragma once

#include <type_traits>
#include <utility>

#include "core/table.h"
#include "core/update.h"

namespace tbe {

// Some columns of a row, in FP32. Only the per-element entries of `state` mean anything.
template <class V>
struct Elements {
  V weight;
  V gradient;  // already summed over the batch
  V state[kMaxStates];
};

template <class Rule, int kState>
constexpr bool kIsPerElement = Rule::kStates[kState].per == Per::kElement;

template <class Rule>
constexpr int kStateCount = static_cast<int>(Rule::kStates.size());

template <class Rule>
constexpr bool has_per_element_state() {
  bool any = false;
  for (const StateSpec& state : Rule::kStates) any |= state.per == Per::kElement;
  return any;
}

// Calls body(index, per_element), both compile-time constants, for each state of the rule.
template <class Rule, int kState = 0, class Body>
TBE_INLINE void for_each_state(Body&& body) {
  if constexpr (kState < kStateCount<Rule>) {
    body(std::integral_constant<int, kState>{}, std::bool_constant<kIsPerElement<Rule, kState>>{});
    for_each_state<Rule, kState + 1>(body);
  }
}

// Calls `body` with a pointer, of the state's type, to one row of it.
template <class Body>
TBE_INLINE decltype(auto) with_state_row(const RowArray& state, int64_t row, Body&& body) {
  if (state.dtype == DType::kFloat32) return body(state.row<float>(row));
  return body(state.row<BFloat16>(row));
}

template <class Rule, class Weight, class Lanes>
class Row {
  using Vector = typename Lanes::Vector;

 public:
  // The weights are read multiplied by `scale`, which is what begin() returned.
  TBE_INLINE Row(const RowPolicy& policy, const Table& table, int32_t table_index, int64_t row,
                 const Lanes& lanes, float scale = 1)
      : policy_(policy),
        table_(table),
        lanes_(lanes),
        row_(row),
        table_index_(table_index),
        scale_(scale) {}

  // A finite number times zero is zero, and any other gives NaN.
  [[nodiscard]] TBE_INLINE bool has_finite_gradient() const {
    return sum_of_squares([](const auto& slice) TBE_LAMBDA { return 0.0F * slice.gradient(); }) ==
           0;
  }

  // Applies the weight decay mode. Comes first, once per row. `decay` is the policy's
  // GlobalDecay, or a faster source of its factors.
  template <class Decay>
  TBE_INLINE float begin(const Decay& decay) {
    scale_ = policy_.shrink;
    if (policy_.global_decay.active()) {
      int64_t& prev_iter = *table_.prev_iter.row<int64_t>(row_);
      scale_ *= decay.factor(prev_iter);
      lanes_.once([&]() TBE_LAMBDA { prev_iter = policy_.global_decay.step(); });
    }
    if (policy_.changes_gradient()) {
      lanes_.for_each_slice([&](const auto& slice) TBE_LAMBDA {
        slice.set_gradient(slice.gradient() + policy_.l2 * slice.read(0, weights()));
      });
    }
    return scale_;
  }

  // The next two are for states declared Per::kRow.
  [[nodiscard]] TBE_INLINE float state(int index) const {
    return with_state(index,
                      [&](const auto* value) TBE_LAMBDA { return lanes_.read(index + 1, value); });
  }

  TBE_INLINE void set_state(int index, float value) const {
    lanes_.once([&]() TBE_LAMBDA {
      with_state(index, [&](auto* stored) TBE_LAMBDA {
        using T = std::remove_pointer_t<decltype(stored)>;
        if constexpr (!std::is_same_v<T, float>) {
          if (policy_.rounds_at_random)
            value = round_at_random(value, noise(index + 1).at(0U), T{});
        }
        *stored = from_float<T>(value);
      });
    });
  }

  [[nodiscard]] TBE_INLINE float mean_square_gradient() const {
    const float sum = sum_of_squares([](const auto& slice) TBE_LAMBDA { return slice.gradient(); });
    return sum * (1.0F / static_cast<float>(table_.dim));  // the division is the same for all rows
  }

  // The length of formula(elements) over the row. What the formula changes is dropped.
  template <class Formula>
  [[nodiscard]] TBE_INLINE float norm(Formula&& formula) const {
    return square_root(sum_of_squares([&](const auto& slice) TBE_LAMBDA {
      auto elements = load(slice);
      return formula(elements);
    }));
  }

  // Stores the weights and per-element states as formula(elements) leaves them. Called last.
  template <class Formula>
  TBE_INLINE void update(Formula&& formula) const {
    float limit = 1;
    if (policy_.max_norm > 0) {
      const float length = norm([&](auto& elements) TBE_LAMBDA {
        formula(elements);
        return elements.weight;
      });
      if (length > policy_.max_norm) limit = policy_.max_norm / length;
    }
    const Noise weight_noise = noise(0);
    lanes_.for_each_slice([&](const auto& slice) TBE_LAMBDA {
      auto elements = load(slice);
      formula(elements);
      store(slice, weights(), limit * elements.weight, weight_noise);
      for_each_state<Rule>([&](auto index, auto per_element) TBE_LAMBDA {
        if constexpr (per_element) {
          with_state(index, [&](auto* state) TBE_LAMBDA {
            store(slice, state, elements.state[index], noise(index + 1));
          });
        }
      });
    });
  }

 private:
  [[nodiscard]] TBE_INLINE Weight* weights() const { return table_.weights.row<Weight>(row_); }

  template <class Body>
  TBE_INLINE decltype(auto) with_state(int index, Body&& body) const {
    return with_state_row(table_.states[index], row_, body);
  }

  template <class Slice>
  [[nodiscard]] TBE_INLINE Elements<Vector> load(const Slice& slice) const {
    Elements<Vector> elements = {scale_ * slice.read(0, weights()), slice.gradient(), {}};
    for_each_state<Rule>([&](auto index, auto per_element) TBE_LAMBDA {
      if constexpr (per_element) {
        elements.state[index] = with_state(
            index, [&](const auto* state) TBE_LAMBDA { return slice.read(index + 1, state); });
      }
    });
    return elements;
  }

  template <class Slice, class T>
  TBE_INLINE void store(const Slice& slice, T* row, Vector value, const Noise& noise) const {
    if constexpr (!std::is_same_v<T, float>) {
      if (policy_.rounds_at_random) value = slice.round_at_random(value, noise, T{});
    }
    slice.store(row, value);
  }

  template <class Term>
  TBE_INLINE float sum_of_squares(Term&& term) const {
    Vector sum = {};
    lanes_.for_each_slice([&](const auto& slice) TBE_LAMBDA {
      const Vector value = slice.mask(term(slice));
      sum = multiply_add(value, value, sum);
    });
    return lanes_.total(sum);
  }

  [[nodiscard]] TBE_INLINE Noise noise(int quantity) const {
    return row_noise(policy_.noise_key, table_index_, quantity, table_.id_of(row_));
  }

  const RowPolicy& policy_;
  const Table& table_;
  const Lanes& lanes_;
  int64_t row_;
  int32_t table_index_;
  float scale_;
};

}  // namespace tbe
