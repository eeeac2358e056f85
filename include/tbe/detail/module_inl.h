// The definitions for tbe/module.h.
#pragma once

#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>

#include <numeric>
#include <ostream>
#include <utility>

#include "tbe/module.h"

namespace tbe {
namespace detail {

constexpr int64_t kMaxStep = int64_t{1} << 62;

}  // namespace detail

inline TableBatchedEmbeddingBagsImpl::TableBatchedEmbeddingBagsImpl(
    TableBatchedEmbeddingBagsOptions options)
    : options_(std::move(options)) {
  reset();
}

inline void TableBatchedEmbeddingBagsImpl::reset() {
  TORCH_CHECK_VALUE(!options_.tables.empty(), "tables must hold at least one table");
  const detail::RuleDeclaration rule = detail::rule_of(options_.optimizer);
  detail::refuse_unused(options_.optimizer, rule);
  quantities_ = detail::declare_quantities(options_.weights_dtype, options_.optimizer, rule);
  update_ = detail::update_options(options_.optimizer, rule);

  std::vector<int64_t>& features = options_.feature_table_map;
  if (features.empty()) {
    features.resize(options_.tables.size());
    std::iota(features.begin(), features.end(), 0);
  }
  layout_ = {{}, detail::describe_tables(options_.tables, quantities_), at::tensor(features)};
  register_tensors();
  set_learning_rate(options_.optimizer.learning_rate);
  rehearse_step();
}

inline void TableBatchedEmbeddingBagsImpl::register_tensors() {
  const auto make = [&](at::IntArrayRef shape, at::ScalarType dtype, double value) {
    return detail::allocate(shape, dtype, options_.device).fill_(value);
  };
  if (detail::is_fused(options_.optimizer)) {
    for (const detail::Quantity& quantity : quantities_) {
      const int64_t size = quantity.offsets(options_.tables).back();
      layout_.buffers.push_back(
          register_buffer(quantity.name, make(size, quantity.dtype, quantity.initial_value)));
    }
    // Autograd calls a backward only on the way to something that requires a gradient.
    parameter_ = register_parameter("placeholder_autograd_tensor", make({0}, at::kFloat, 0));
  } else {
    const detail::Quantity& weights = quantities_.front();
    const int64_t size = weights.offsets(options_.tables).back();
    int64_t width = 0;
    for (const TableSpec& table : options_.tables) width = std::gcd(width, table.dim);
    parameter_ = register_parameter(weights.name, make({size / width, width}, weights.dtype, 0));
    detail::expect_sparse_gradient(parameter_);
    layout_.buffers = {parameter_};
  }
  learning_rate_ = register_buffer("learning_rate", make({1}, at::kDouble, 0));
  step_ = register_buffer("iter", make({1}, at::kLong, 0));
  seed_ = register_buffer("seed", at::randint(detail::kMaxStep, {1}, at::kLong).to(step_.device()));
  warnings_ = register_buffer("bounds_check_warning", make({1}, at::kLong, 0));
  options_.device = step_.device();  // now with its index
}

// A step on an empty batch, so that the ops refuse bad options now and not in the first backward.
inline void TableBatchedEmbeddingBagsImpl::rehearse_step() const {
  const auto lookup = prepare_lookup();
  if (lookup->update) lookup->update->step = step_.clone();
  const ops::Bags bags =
      lookup->bags(at::zeros({0}, step_.options()), at::zeros({1}, step_.options()), std::nullopt);
  lookup->train(bags, {ops::lookup(layout_, bags, lookup->options), lookup->max_gradient});
}

// On CUDA, BoundsCheckMode::kRaise leaves a bad batch's error for the next lookup or read.
inline void TableBatchedEmbeddingBagsImpl::raise_late_error() const {
  static const auto op = detail::find_op("_tbe::raise_late_error");
  if (step_.is_cuda()) detail::call_op(op, layout_.buffers[0]);
}

inline int64_t TableBatchedEmbeddingBagsImpl::optimizer_step() const {
  raise_late_error();
  return step_.item<int64_t>();
}

inline c10::intrusive_ptr<detail::Lookup> TableBatchedEmbeddingBagsImpl::prepare_lookup() const {
  // A copy, since the rate may be set again before this lookup's backward.
  const at::Tensor learning_rate = learning_rate_.clone();
  const bool is_global = update_.weight_decay_mode == WeightDecayMode::kDecoupleGlobal;
  const bool is_fused = detail::is_fused(options_.optimizer);

  auto lookup = c10::make_intrusive<detail::Lookup>();
  lookup->layout = layout_;
  lookup->pooling_mode = options_.pooling_mode;
  lookup->options = {options_.output_dtype, options_.bounds_check_mode, warnings_};
  const bool raises_late = options_.bounds_check_mode == BoundsCheckMode::kRaise;
  // A sparse gradient waits for the device anyway.
  if (raises_late && !is_fused) lookup->options.bounds_check_mode = BoundsCheckMode::kFatal;
  if (is_global) lookup->options.pending = {learning_rate, step_, update_.decay};
  lookup->max_gradient = options_.optimizer.max_gradient;
  lookup->leaves_gradient = !is_fused && parameter_.requires_grad();
  if (is_fused && parameter_.requires_grad()) {
    ops::UpdateOptions& update = lookup->update.emplace(update_);
    update.learning_rate = learning_rate;
    update.step = step_;
    if (options_.optimizer.stochastic_rounding) update.seed = seed_;
    update.skip_bad_batch = raises_late && step_.is_cuda();
    lookup->is_in_eval_mode = !is_training();
  }
  return lookup;
}

inline std::vector<int64_t> TableBatchedEmbeddingBagsImpl::flat_batch_sizes(
    const ForwardOptions& options) const {
  const auto& per_feature = options.batch_size_per_feature_per_rank;
  const size_t features = options_.feature_table_map.size();
  std::vector<int64_t> flat;
  for (const std::vector<int64_t>& per_rank : per_feature) {
    TORCH_CHECK_VALUE(per_feature.size() == features && !per_rank.empty() &&
                          per_rank.size() == per_feature.front().size(),
                      "batch_size_per_feature_per_rank needs one size per rank for each of ",
                      features, " features");
    flat.insert(flat.end(), per_rank.begin(), per_rank.end());
  }
  return flat;
}

inline at::Tensor TableBatchedEmbeddingBagsImpl::forward(const at::Tensor& indices,
                                                         const at::Tensor& offsets,
                                                         const ForwardOptions& options) const {
  TORCH_CHECK_VALUE(indices.defined() && offsets.defined(), "indices and offsets must be tensors");
  const auto lookup = prepare_lookup();
  lookup->batch_sizes = flat_batch_sizes(options);
  std::optional<at::Tensor> flags = options.feature_requires_grad;
  if (flags) {
    TORCH_CHECK_VALUE(flags->sizes() == layout_.feature_tables.sizes(),
                      "feature_requires_grad has shape ", flags->sizes(), ", but there are ",
                      layout_.feature_tables.numel(), " features");
    flags = flags->to(options_.device, at::kBool);
  }
  return detail::LookupFunction::apply(parameter_, options.per_sample_weights, indices, offsets,
                                       flags, lookup);
}

inline std::vector<at::Tensor> TableBatchedEmbeddingBagsImpl::split_embedding_weights() const {
  raise_late_error();
  return quantities_.front().views(options_.tables, layout_.buffers.front());
}

inline std::vector<std::vector<at::Tensor>> TableBatchedEmbeddingBagsImpl::split_optimizer_states()
    const {
  std::vector<std::vector<at::Tensor>> states(options_.tables.size());
  for (size_t state = 1; state < quantities_.size(); ++state) {
    const auto views = quantities_[state].views(options_.tables, layout_.buffers[state]);
    for (size_t table = 0; table < views.size(); ++table) states[table].push_back(views[table]);
  }
  return states;
}

inline void TableBatchedEmbeddingBagsImpl::init_embedding_weights_uniform(double low, double high) {
  for (const at::Tensor& weights : split_embedding_weights()) weights.uniform_(low, high);
  if (options_.optimizer.weight_decay_mode == WeightDecayMode::kDecoupleGlobal) {
    layout_.buffers.back().zero_();  // prev_iter: new weights owe no decay
  }
}

inline void TableBatchedEmbeddingBagsImpl::set_learning_rate(double learning_rate) {
  TORCH_CHECK_VALUE(
      detail::is_fused(options_.optimizer) || learning_rate == OptimizerOptions().learning_rate,
      "learning_rate has no effect with optimizer none");
  options_.optimizer.learning_rate = detail::non_negative(learning_rate, "learning_rate");
  learning_rate_.fill_(learning_rate);
}

inline void TableBatchedEmbeddingBagsImpl::set_optimizer_step(int64_t step) {
  TORCH_CHECK_VALUE(0 <= step && step <= detail::kMaxStep, "step is ", step, "; allowed are 0 to ",
                    detail::kMaxStep);
  step_.fill_(step);
}

inline void TableBatchedEmbeddingBagsImpl::to(at::Device device, at::ScalarType dtype,
                                              bool non_blocking) {
  to(device, non_blocking);
  to(dtype, non_blocking);
}

inline void TableBatchedEmbeddingBagsImpl::to(at::ScalarType dtype, bool /*non_blocking*/) {
  if (dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16) {
    options_.output_dtype = dtype;
  } else {
    // Not an error, which would leave the rest of a parent model half cast.
    TORCH_WARN("embeddings cannot be ", dtype, "; their output stays ", options_.output_dtype);
  }
}

inline void TableBatchedEmbeddingBagsImpl::to(at::Device device, bool non_blocking) {
  const at::Device target = at::empty({0}, device).device();  // with its index
  if (target == options_.device) return;

  // All is copied first, so that running out of memory leaves the module as it was.
  std::vector<at::Tensor> tensors = buffers();
  tensors.push_back(parameter_);
  std::vector<at::Tensor> copies;
  copies.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    copies.push_back(detail::allocate(tensor.sizes(), tensor.scalar_type(), target)
                         .copy_(tensor.detach(), non_blocking));
  }
  const at::Tensor gradient =
      parameter_.grad().defined() ? parameter_.grad().to(target) : at::Tensor();
  for (size_t i = 0; i < tensors.size(); ++i) tensors[i].set_data(copies[i]);
  parameter_.mutable_grad() = gradient;
  options_.device = target;
}

inline detail::NamedTensors TableBatchedEmbeddingBagsImpl::saved_tensors() const {
  raise_late_error();
  detail::NamedTensors tensors = {
      {"learning_rate", learning_rate_}, {"iter", step_}, {"seed", seed_}};
  for (size_t i = 0; i < quantities_.size(); ++i) {
    tensors.insert(quantities_[i].name, layout_.buffers[i]);
  }
  return tensors;
}

// In place, so that views and huge pages stay.
inline void TableBatchedEmbeddingBagsImpl::restore(const detail::NamedTensors& saved) {
  set_learning_rate(saved["learning_rate"].item<double>());
  const c10::NoGradGuard no_grad;
  for (const auto& item : saved_tensors()) item->copy_(saved[item.key()]);
}

inline void TableBatchedEmbeddingBagsImpl::save(torch::serialize::OutputArchive& archive) const {
  detail::write_archive(archive, options_, saved_tensors());
}

inline void TableBatchedEmbeddingBagsImpl::load(torch::serialize::InputArchive& archive) {
  restore(detail::read_archive(archive, options_, saved_tensors()));
}

inline void TableBatchedEmbeddingBagsImpl::load_state_dict(const c10::IValue& state_dict,
                                                           const std::string& prefix) {
  // All is read first, so that a dict which does not fit changes nothing.
  raise_late_error();
  const detail::StateDict saved(state_dict, prefix, options_);
  TORCH_CHECK_VALUE(options_.optimizer.weight_decay_mode == WeightDecayMode::kDecoupleGlobal ||
                        !saved.has({"prev_iter", at::kLong}),
                    "the state dict has prev_iter, which needs weight_decay_mode kDecoupleGlobal");
  std::vector<std::vector<at::Tensor>> sources;
  sources.reserve(quantities_.size());
  for (const detail::Quantity& quantity : quantities_) sources.push_back(saved.views(quantity));
  const double rate =
      detail::non_negative(saved.scalar("learning_rate_tensor").toDouble(), "learning_rate");
  const int64_t seed = saved.scalar("seed").toLong();

  set_optimizer_step(saved.scalar("iter").toLong());
  if (detail::is_fused(options_.optimizer)) set_learning_rate(rate);
  seed_.fill_(seed);
  for (size_t i = 0; i < quantities_.size(); ++i) {
    const auto targets = quantities_[i].views(options_.tables, layout_.buffers[i]);
    for (size_t table = 0; table < targets.size(); ++table) {
      targets[table].copy_(sources[i][table].view_as(targets[table]));
    }
  }
}

// Cloneable's own would hold a third copy of the tables on the way, and lose the huge pages.
inline std::shared_ptr<torch::nn::Module> TableBatchedEmbeddingBagsImpl::clone(
    const std::optional<at::Device>& device) const {
  TableBatchedEmbeddingBagsOptions options = options_;
  options.device = device.value_or(options_.device);
  auto copy = std::make_shared<TableBatchedEmbeddingBagsImpl>(std::move(options));
  copy->restore(saved_tensors());
  copy->warnings_.copy_(warnings_);
  copy->parameter_.set_requires_grad(parameter_.requires_grad());
  copy->train(is_training());
  return copy;
}

inline void TableBatchedEmbeddingBagsImpl::pretty_print(std::ostream& stream) const {
  stream << "tbe::TableBatchedEmbeddingBags(tables=" << options_.tables.size()
         << ", features=" << options_.feature_table_map.size()
         << ", optimizer=" << options_.optimizer.name
         << ", learning_rate=" << options_.optimizer.learning_rate << ")";
}

}  // namespace tbe
