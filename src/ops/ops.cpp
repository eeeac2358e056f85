// torch.ops.tbe: schemas and entry points. docs/ops.md describes the arguments.
#include <torch/csrc/stable/library.h>

#include <tuple>

#include "core/errors.h"
#include "core/size_limits.h"
#include "ops/call.h"
#include "ops/grouping.h"
#include "ops/options.h"

namespace tbe::ops {
namespace {

using OptionalTensor = std::optional<Tensor>;

// `sizes` may be None in place of an empty list, since AOTInductor passes an empty list as None.
Tensor lookup(const std::vector<Tensor>& buffers, const Tensor& tables,
              const Tensor& feature_tables, const Tensor& indices, const Tensor& offsets,
              const OptionalTensor& per_sample_weights,
              const std::optional<std::vector<int64_t>>& sizes, int64_t pooling_mode,
              const Shape& output_shape, ScalarType output_dtype, int64_t bounds_check_mode,
              const OptionalTensor& bounds_check_warning, const OptionalTensor& learning_rate,
              const OptionalTensor& step, double weight_decay, int64_t start_iter,
              double lower_bound) {
  const std::vector<int64_t> batch_sizes = sizes.value_or(std::vector<int64_t>());
  Call call({buffers, tables, feature_tables, indices, offsets, per_sample_weights, batch_sizes,
             pooling_mode},
            {nullptr, step.has_value()});
  const auto read =
      read_options(call, learning_rate, step, {weight_decay, start_iter, lower_bound});
  const BoundsCheck check = bounds_check(call, bounds_check_mode, bounds_check_warning);
  Tensor output = call.allocate_output(output_shape, output_dtype);
  call.backend().lookup(call.batch(), read, check, call.runtime());
  return output;
}

// Returns the output, a copy of the learning rate, and the `grouping` argument of the calls that
// make up this lookup's backward. It takes those of the update's arguments that locate rows.
std::tuple<Tensor, Tensor, Tensor> lookup_and_group(
    const std::vector<Tensor>& buffers, const Tensor& tables, const Tensor& feature_tables,
    const Tensor& indices, const Tensor& offsets, const OptionalTensor& per_sample_weights,
    const std::vector<int64_t>& batch_sizes, int64_t pooling_mode, const Shape& output_shape,
    ScalarType output_dtype, int64_t bounds_check_mode, const Tensor& bounds_check_warning,
    const std::string& optimizer, const Tensor& learning_rate, const Tensor& step,
    int64_t weight_decay_mode, double weight_decay, int64_t start_iter, double lower_bound) {
  const RuleSpec& rule = find_rule(optimizer);
  const bool decays = decay_mode(rule, weight_decay_mode) == DecayMode::kDecoupleGlobal;
  Call call({buffers, tables, feature_tables, indices, offsets, per_sample_weights, batch_sizes,
             pooling_mode},
            {&rule, decays});
  const ReadOptions read =
      decays ? read_options(call, learning_rate, step, {weight_decay, start_iter, lower_bound})
             : ReadOptions{};
  const BoundsCheck check = bounds_check(call, bounds_check_mode, bounds_check_warning);
  Tensor output = call.allocate_output(output_shape, output_dtype);
  Tensor saved_rate = allocate({1}, ScalarType::Double, call.device());
  const SavedRate rate = {static_cast<const double*>(scalar_address(
                              "learning_rate", learning_rate, ScalarType::Double, call.device())),
                          static_cast<double*>(saved_rate.mutable_data_ptr())};
  auto grouping = call.backend().lookup_and_group(call.batch(), read, check, rate, call.runtime());
  return {output, saved_rate, grouping_handle(call, std::move(grouping))};
}

void update(const std::vector<Tensor>& buffers, const Tensor& tables, const Tensor& feature_tables,
            const Tensor& indices, const Tensor& offsets, const OptionalTensor& per_sample_weights,
            const std::vector<int64_t>& batch_sizes, int64_t pooling_mode,
            const Tensor& output_gradient, std::optional<double> max_gradient,
            const std::string& optimizer, const std::vector<double>& parameters,
            const Tensor& learning_rate, const Tensor& step, const OptionalTensor& seed,
            double max_norm, int64_t weight_decay_mode, double weight_decay, int64_t start_iter,
            double lower_bound, const OptionalTensor& row_ids, const OptionalTensor& grouping,
            bool skip_bad_batch) {
  const RuleSpec& rule = find_rule(optimizer);
  const DecayMode mode = decay_mode(rule, weight_decay_mode);
  Call call({buffers, tables, feature_tables, indices, offsets, per_sample_weights, batch_sizes,
             pooling_mode},
            {&rule, mode == DecayMode::kDecoupleGlobal, row_ids ? &*row_ids : nullptr});
  call.set_output_gradient(output_gradient);
  call.require_ids_outside(buffers);
  if (grouping) call.set_grouping(find_grouping(*grouping, call));
  UpdateOptions options =
      update_options(rule, parameters, mode, {weight_decay, start_iter, lower_bound}, max_norm);
  options.clock = call.clock(learning_rate, step);
  options.skips_bad_batch = skip_bad_batch;
  if (seed) {
    options.seed =
        static_cast<int64_t*>(scalar_address("seed", *seed, ScalarType::Long, call.device()));
  }
  call.backend().update(call.batch(), clipping_limit(max_gradient), options, call.runtime());
}

// The entries can be sorted only if the trainable tables follow each other in the buffer.
void require_sparse_layout(const std::vector<Table>& tables, const char* start, size_t bytes,
                           int64_t width) {
  const char* end = start + bytes;
  const char* taken = start;
  require(1 <= width && width <= kMaxDim, "width is ", width, "; allowed are 1 to ", kMaxDim);
  for (size_t index = 0; index < tables.size(); ++index) {
    const Table& table = tables[index];
    if (!table.trainable || table.rows == 0) continue;
    const int64_t size = size_of(table.weights.dtype);
    const char* table_end = table.weights.row(table.rows - 1) + table.dim * size;
    require(taken <= table.weights.base && table_end <= end, "table ", index,
            " is trainable, so it must lie in the first buffer, after the tables before it");
    require(table.dim % width == 0 && table.weights.stride % (width * size) == 0 &&
                (table.weights.base - start) % (width * size) == 0,
            "width ", width, " does not divide the dim, offset and stride of table ", index);
    taken = table_end;
  }
}

std::tuple<Tensor, Tensor> sparse_gradient(const std::vector<Tensor>& buffers, const Tensor& tables,
                                           const Tensor& feature_tables, const Tensor& indices,
                                           const Tensor& offsets,
                                           const OptionalTensor& per_sample_weights,
                                           const std::vector<int64_t>& batch_sizes,
                                           int64_t pooling_mode, const Tensor& output_gradient,
                                           std::optional<double> max_gradient, int64_t width) {
  Call call({buffers, tables, feature_tables, indices, offsets, per_sample_weights, batch_sizes,
             pooling_mode},
            {});
  call.set_output_gradient(output_gradient);
  const Tensor& weights = buffers[0];
  require(float_dtype("the first buffer", weights.scalar_type()) ==
              call.batch().tables[0].weights.dtype,
          "the first buffer must have the dtype of the weights");
  const char* start = address_of(weights, call.runtime());
  require_sparse_layout(call.batch().tables, start, weights.numel() * weights.element_size(),
                        width);

  std::tuple<Tensor, Tensor> result;
  const SparseGradientOptions options = {
      start, static_cast<int32_t>(width), [&](int64_t entries) -> SparseGradient {
        auto& [positions, values] = result;
        positions = allocate({1, entries}, ScalarType::Long, call.device());
        values = allocate({entries, width}, ScalarType::Float, call.device());
        return {static_cast<int64_t*>(positions.mutable_data_ptr()),
                static_cast<float*>(values.mutable_data_ptr())};
      }};
  call.backend().sparse_gradient(call.batch(), clipping_limit(max_gradient), options,
                                 call.runtime());
  return result;
}

Tensor per_sample_weights_gradient(const std::vector<Tensor>& buffers, const Tensor& tables,
                                   const Tensor& feature_tables, const Tensor& indices,
                                   const Tensor& offsets, const std::vector<int64_t>& batch_sizes,
                                   int64_t pooling_mode, const Tensor& output_gradient,
                                   std::optional<double> max_gradient,
                                   const OptionalTensor& feature_requires_grad,
                                   const OptionalTensor& learning_rate, const OptionalTensor& step,
                                   double weight_decay, int64_t start_iter, double lower_bound,
                                   const OptionalTensor& grouping) {
  Call call(
      {buffers, tables, feature_tables, indices, offsets, std::nullopt, batch_sizes, pooling_mode},
      {nullptr, step.has_value()});
  require(call.batch().ids.pooling != Pooling::kSequence,
          "per_sample_weights needs pooling_mode SUM or MEAN");
  call.set_output_gradient(output_gradient);
  if (grouping) call.set_grouping(find_grouping(*grouping, call));
  const auto read =
      read_options(call, learning_rate, step, {weight_decay, start_iter, lower_bound});

  OptionalTensor wanted;
  if (feature_requires_grad) {
    constexpr const char* kName = "feature_requires_grad";
    require_device(kName, *feature_requires_grad, call.device());
    require_type(kName, *feature_requires_grad, ScalarType::Bool);
    require(feature_requires_grad->numel() == call.features(), kName, " has ",
            feature_requires_grad->numel(), " entries, but there are ", call.features(),
            " features");
    wanted = as_contiguous(*feature_requires_grad);
  }
  Tensor gradient = allocate({indices.numel()}, ScalarType::Float, call.device());
  call.backend().sample_weight_gradient(
      call.batch(), clipping_limit(max_gradient), read,
      wanted ? static_cast<const bool*>(wanted->const_data_ptr()) : nullptr,
      static_cast<float*>(gradient.mutable_data_ptr()), call.runtime());
  return gradient;
}

// A tensor on the device of `like` whose memory is that of `pinned`, which it keeps alive.
Tensor device_view(const Tensor& pinned, const Tensor& like) {
  require_device("pinned", pinned, cpu_device());
  require(pinned.is_contiguous(), "pinned must be contiguous");
  TorchRuntime runtime(like.device());
  return torch::stable::from_blob(address_of(pinned, runtime), pinned.sizes(), pinned.strides(),
                                  like.device(), pinned.scalar_type(), [pinned](void* /*data*/) {});
}

// `weights` begins with the first table of the lookups whose error is wanted.
void raise_late_error(const Tensor& weights) {
  TorchRuntime runtime(weights.device());
  runtime.backend().raise_late_error(address_of(weights, runtime), runtime);
}

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("lookup", TORCH_BOX(&lookup));
  library.impl("update", TORCH_BOX(&update));
  library.impl("sparse_gradient", TORCH_BOX(&sparse_gradient));
  library.impl("per_sample_weights_gradient", TORCH_BOX(&per_sample_weights_gradient));
}

}  // namespace

STABLE_TORCH_LIBRARY(tbe, library) {
  library.def(
      "lookup(Tensor[] buffers, Tensor tables, Tensor feature_tables, Tensor indices, "
      "Tensor offsets, Tensor? per_sample_weights, SymInt[]? batch_sizes, int pooling_mode, "
      "SymInt[] output_shape, ScalarType output_dtype, int bounds_check_mode=0, "
      "Tensor(a!)? bounds_check_warning=None, Tensor? learning_rate=None, Tensor? step=None, "
      "float weight_decay=0., int start_iter=0, float lower_bound=0.) -> Tensor");
  library.def(
      "update(Tensor(a!)[] buffers, Tensor tables, Tensor feature_tables, Tensor indices, "
      "Tensor offsets, Tensor? per_sample_weights, SymInt[] batch_sizes, int pooling_mode, "
      "Tensor output_gradient, float? max_gradient, str optimizer, float[] parameters, "
      "Tensor learning_rate, Tensor(b!) step, Tensor? seed=None, float max_norm=0., "
      "int weight_decay_mode=0, float weight_decay=0., int start_iter=0, float lower_bound=0., "
      "Tensor? row_ids=None, Tensor? grouping=None, bool skip_bad_batch=False) -> ()");
  library.def(
      "sparse_gradient(Tensor[] buffers, Tensor tables, Tensor feature_tables, Tensor indices, "
      "Tensor offsets, Tensor? per_sample_weights, SymInt[] batch_sizes, int pooling_mode, "
      "Tensor output_gradient, float? max_gradient, int width) -> (Tensor, Tensor)");
  library.def(
      "per_sample_weights_gradient(Tensor[] buffers, Tensor tables, Tensor feature_tables, "
      "Tensor indices, Tensor offsets, SymInt[] batch_sizes, int pooling_mode, "
      "Tensor output_gradient, float? max_gradient, Tensor? feature_requires_grad=None, "
      "Tensor? learning_rate=None, Tensor? step=None, float weight_decay=0., int start_iter=0, "
      "float lower_bound=0., Tensor? grouping=None) -> Tensor");
}

// For the Python module alone, which can promise that a grouping meets the ids it was made of.
STABLE_TORCH_LIBRARY_FRAGMENT(_tbe, library) {
  library.def(
      "lookup_and_group(Tensor[] buffers, Tensor tables, Tensor feature_tables, Tensor indices, "
      "Tensor offsets, Tensor? per_sample_weights, SymInt[] batch_sizes, int pooling_mode, "
      "SymInt[] output_shape, ScalarType output_dtype, int bounds_check_mode, "
      "Tensor(a!) bounds_check_warning, str optimizer, Tensor learning_rate, Tensor step, "
      "int weight_decay_mode, float weight_decay, int start_iter, float lower_bound) "
      "-> (Tensor, Tensor, Tensor)");
  library.def("raise_late_error(Tensor weights) -> ()");
  library.def("device_view(Tensor pinned, Tensor like) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(_tbe, CompositeExplicitAutograd, library) {
  library.impl("lookup_and_group", TORCH_BOX(&lookup_and_group));
  library.impl("raise_late_error", TORCH_BOX(&raise_late_error));
  library.impl("device_view", TORCH_BOX(&device_view));
}

STABLE_TORCH_LIBRARY_IMPL(tbe, CPU, library) { register_kernels(library); }

STABLE_TORCH_LIBRARY_IMPL(tbe, CUDA, library) { register_kernels(library); }

}  // namespace tbe::ops
