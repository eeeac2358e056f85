// One lookup, and what its backward does.
#pragma once

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <torch/csrc/autograd/custom_function.h>

#include <memory>
#include <optional>
#include <utility>

#include "tbe/ops.h"

namespace tbe::detail {

// All of a lookup but the ids, as it stood at the forward call. Its tensors stay out of
// save_for_backward: the tables change between a forward and its backward.
struct Lookup : torch::CustomClassHolder {
  ops::Layout layout;
  std::vector<int64_t> batch_sizes;
  PoolingMode pooling_mode = PoolingMode::kSum;
  ops::LookupOptions options;
  std::optional<double> max_gradient;
  std::optional<ops::UpdateOptions> update;  // none if the tables are frozen or get a gradient
  bool leaves_gradient = false;
  bool is_in_eval_mode = false;  // set only beside `update`

  [[nodiscard]] ops::Bags bags(const at::Tensor& indices, const at::Tensor& offsets,
                               const std::optional<at::Tensor>& sample_weights) const {
    return {indices, offsets, sample_weights, batch_sizes, pooling_mode};
  }

  // Does to the tables what backward does, and returns the gradient of the weights if they get one.
  at::Tensor train(const ops::Bags& bags, const ops::OutputGradient& gradient) const {
    if (update) ops::update(layout, bags, gradient, *update);
    if (!leaves_gradient) return {};
    const at::Tensor& weights = layout.buffers[0];
    const auto [indices, values] = ops::sparse_gradient(layout, bags, gradient, weights.size(1));
    return at::_sparse_coo_tensor_unsafe(indices, values, weights.sizes(),
                                         values.options().layout(at::kSparse),
                                         /*is_coalesced=*/true);
  }
};

inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

struct LookupFunction : torch::autograd::Function<LookupFunction> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;

  // `parameter` is the module's only one: the weights, or the anchor of a fused update.
  static at::Tensor forward(Context* context, const at::Tensor& /*parameter*/,
                            const std::optional<at::Tensor>& sample_weights,
                            const at::Tensor& indices, const at::Tensor& offsets,
                            const std::optional<at::Tensor>& feature_requires_grad,
                            const c10::intrusive_ptr<Lookup>& lookup) {
    context->saved_data["lookup"] = c10::IValue::make_capsule(lookup);
    context->save_for_backward({indices, offsets, sample_weights.value_or(at::Tensor()),
                                feature_requires_grad.value_or(at::Tensor())});
    return ops::lookup(lookup->layout, lookup->bags(indices, offsets, sample_weights),
                       lookup->options);
  }

  static Tensors backward(Context* context, const Tensors& output_gradients) {
    const auto lookup =
        c10::static_intrusive_pointer_cast<Lookup>(context->saved_data["lookup"].toCapsule());
    const Tensors saved = context->get_saved_variables();
    const ops::Bags bags = lookup->bags(saved[0], saved[1], if_defined(saved[2]));
    const ops::OutputGradient gradient = {output_gradients[0], lookup->max_gradient};

    at::Tensor sample_weights_gradient;
    if (bags.per_sample_weights && context->needs_input_grad(1)) {
      TORCH_CHECK(!at::GradMode::is_enabled(),
                  "create_graph is not supported with per_sample_weights");
      sample_weights_gradient = ops::per_sample_weights_gradient(
          lookup->layout, bags, gradient, {if_defined(saved[3]), lookup->options.pending});
    }
    // torch::autograd::grad, or a backward to other inputs, does not ask for the tables.
    if (!context->needs_input_grad(0)) return {{}, sample_weights_gradient, {}, {}, {}, {}};
    TORCH_CHECK(!lookup->is_in_eval_mode,
                "this backward would update tables that were looked up in eval mode; call train() "
                "to train them, or freeze them with parameters()[0].set_requires_grad(false)");
    return {lookup->train(bags, gradient), sample_weights_gradient, {}, {}, {}, {}};
  }
};

// Accumulation forgets that a gradient is coalesced, or undoes it.
struct KeepCoalesced final : torch::autograd::PostAccumulateGradHook {
  void operator()(const at::Tensor& weights) override {
    at::Tensor& gradient = weights.mutable_grad();
    if (!gradient.defined() || !gradient.is_sparse() || gradient.is_coalesced()) return;
    const at::Tensor entries = gradient._indices()[0];
    const bool ascends = entries.slice(0, 1).gt(entries.slice(0, 0, -1)).all().item<bool>();
    gradient = ascends ? gradient._coalesced_(true) : gradient.coalesce();
  }
};

inline void expect_sparse_gradient(const at::Tensor& weights) {
  weights.set_grad_dtype(at::kFloat);  // torch cannot add sparse FP16 gradients
  torch::autograd::impl::set_post_acc_grad_hooks(weights, std::make_unique<KeepCoalesced>());
}

}  // namespace tbe::detail
