// The ops of torch.ops.tbe as typed functions; docs/ops.md describes their arguments. They record
// nothing for autograd, and throw a std::exception before any write if an argument is wrong.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tbe/detail/dispatch.h"
#include "tbe/detail/output_shape.h"
#include "tbe/enums.h"

namespace tbe::ops {

// Where the rows lie, and which table each feature uses.
struct Layout {
  std::vector<at::Tensor> buffers{};
  at::Tensor tables{};
  at::Tensor feature_tables{};
};

struct Bags {
  at::Tensor indices{};
  at::Tensor offsets{};
  std::optional<at::Tensor> per_sample_weights{};
  std::vector<int64_t> batch_sizes{};  // [feature * ranks + rank]; empty for a fixed batch
  PoolingMode pooling_mode = PoolingMode::kSum;
};

struct OutputGradient {
  at::Tensor values{};
  std::optional<double> max_gradient{};
};

struct WeightDecay {
  double weight_decay = 0;
  int64_t start_iter = 0;  // this and the next are for global weight decay
  double lower_bound = 0;
};

// With both tensors, rows are read with the global weight decay that they are owed.
struct PendingDecay {
  std::optional<at::Tensor> learning_rate{};
  std::optional<at::Tensor> step{};
  WeightDecay decay{};
};

struct LookupOptions {
  at::ScalarType output_dtype = at::kFloat;
  BoundsCheckMode bounds_check_mode = BoundsCheckMode::kFatal;
  std::optional<at::Tensor> bounds_check_warning{};
  PendingDecay pending{};
};

struct UpdateOptions {
  std::string optimizer{};
  std::vector<double> parameters{};
  at::Tensor learning_rate{};
  at::Tensor step{};
  std::optional<at::Tensor> seed{};  // rounds stochastically if given
  double max_norm = 0;
  WeightDecayMode weight_decay_mode = WeightDecayMode::kNone;
  WeightDecay decay{};
  bool skip_bad_batch = false;
  std::optional<at::Tensor> non_finite_rows{};  // skips and counts such rows if given
};

struct PerSampleWeightsGradientOptions {
  std::optional<at::Tensor> feature_requires_grad{};
  PendingDecay pending{};
};

// The parts of a coalesced sparse COO tensor.
struct SparseEntries {
  at::Tensor indices;
  at::Tensor values;
};

inline at::Tensor lookup(const Layout& layout, const Bags& bags,
                         const LookupOptions& options = {}) {
  static const auto op = detail::find_op("tbe::lookup");
  const auto shape = detail::output_shape(
      detail::feature_dims(layout.tables, layout.feature_tables), bags.pooling_mode,
      bags.indices.numel(), bags.offsets.numel() - 1, bags.batch_sizes);
  const auto& [learning_rate, step, decay] = options.pending;
  const auto results =
      detail::call_op(op, layout.buffers, layout.tables, layout.feature_tables, bags.indices,
                      bags.offsets, bags.per_sample_weights, bags.batch_sizes,
                      static_cast<int64_t>(bags.pooling_mode), shape, options.output_dtype,
                      static_cast<int64_t>(options.bounds_check_mode), options.bounds_check_warning,
                      learning_rate, step, decay.weight_decay, decay.start_iter, decay.lower_bound);
  return results[0].toTensor();
}

// Updates each distinct row of the trainable tables once, in place, and adds 1 to the step.
inline void update(const Layout& layout, const Bags& bags, const OutputGradient& gradient,
                   const UpdateOptions& options) {
  static const auto op = detail::find_op("tbe::update");
  detail::call_op(op, layout.buffers, layout.tables, layout.feature_tables, bags.indices,
                  bags.offsets, bags.per_sample_weights, bags.batch_sizes,
                  static_cast<int64_t>(bags.pooling_mode), gradient.values, gradient.max_gradient,
                  options.optimizer, options.parameters, options.learning_rate, options.step,
                  options.seed, options.max_norm, static_cast<int64_t>(options.weight_decay_mode),
                  options.decay.weight_decay, options.decay.start_iter, options.decay.lower_bound,
                  /*row_ids=*/std::nullopt, /*grouping=*/std::nullopt, options.skip_bad_batch,
                  options.non_finite_rows);
}

// The gradient of the first buffer, seen as a matrix of `width` columns.
inline SparseEntries sparse_gradient(const Layout& layout, const Bags& bags,
                                     const OutputGradient& gradient, int64_t width) {
  static const auto op = detail::find_op("tbe::sparse_gradient");
  const auto results = detail::call_op(op, layout.buffers, layout.tables, layout.feature_tables,
                                       bags.indices, bags.offsets, bags.per_sample_weights,
                                       bags.batch_sizes, static_cast<int64_t>(bags.pooling_mode),
                                       gradient.values, gradient.max_gradient, width);
  return {results[0].toTensor(), results[1].toTensor()};
}

// Reads the rows, so it goes before the step's update.
inline at::Tensor per_sample_weights_gradient(const Layout& layout, const Bags& bags,
                                              const OutputGradient& gradient,
                                              const PerSampleWeightsGradientOptions& options = {}) {
  static const auto op = detail::find_op("tbe::per_sample_weights_gradient");
  const auto& [learning_rate, step, decay] = options.pending;
  const auto results = detail::call_op(
      op, layout.buffers, layout.tables, layout.feature_tables, bags.indices, bags.offsets,
      bags.batch_sizes, static_cast<int64_t>(bags.pooling_mode), gradient.values,
      gradient.max_gradient, options.feature_requires_grad, learning_rate, step, decay.weight_decay,
      decay.start_iter, decay.lower_bound, /*grouping=*/std::nullopt);
  return results[0].toTensor();
}

}  // namespace tbe::ops
