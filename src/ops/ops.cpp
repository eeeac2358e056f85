// The ops of a training step: schemas and entry points. docs/ops.md describes the arguments.
#include <torch/csrc/stable/library.h>

#include <numeric>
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
  const BoundsCheck check = bounds_check(call.device(), bounds_check_mode, bounds_check_warning);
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
  const BoundsCheck check = bounds_check(call.device(), bounds_check_mode, bounds_check_warning);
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
            bool skip_bad_batch, const OptionalTensor& non_finite_rows) {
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
  options.clock = read_clock(learning_rate, step, call.device());
  options.skips_bad_batch = skip_bad_batch;
  options.seed = read_seed(seed, call.device());
  if (non_finite_rows) {
    options.non_finite_rows = static_cast<int64_t*>(
        scalar_address("non_finite_rows", *non_finite_rows, ScalarType::Long, call.device()));
  }
  call.backend().update(call.batch(), clipping_limit(max_gradient), options, call.runtime());
}

using Placements = std::vector<SparseGradientOptions::Placement>;

// Where each table's rows are among those of a buffer that is seen as a matrix of `width` columns.
// The entries come out sorted only if the trainable tables follow each other in the buffer.
Placements places_in_buffer(const std::vector<Table>& tables, const char* start, size_t bytes,
                            int64_t width) {
  const char* end = start + bytes;
  const char* taken = start;
  Placements placements(tables.size());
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
    const auto entry_bytes = static_cast<int32_t>(width * size);
    placements[index] = {(table.weights.base - start) / entry_bytes,
                         table.weights.stride / entry_bytes,
                         static_cast<int32_t>(table.dim / width)};
  }
  return placements;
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
  const size_t bytes = weights.numel() * weights.element_size();

  std::tuple<Tensor, Tensor> result;
  const SparseGradientOptions options = {
      places_in_buffer(call.batch().tables, start, bytes, width), static_cast<int32_t>(width),
      [&](GradientSize size) -> SparseGradient {
        auto& [entries, values] = result;
        entries = allocate({1, size.entries}, ScalarType::Long, call.device());
        values = allocate({size.entries, width}, ScalarType::Float, call.device());
        return {static_cast<int64_t*>(entries.mutable_data_ptr()),
                static_cast<float*>(values.mutable_data_ptr())};
      }};
  call.backend().sparse_gradient(call.batch(), clipping_limit(max_gradient), options,
                                 call.runtime());
  return result;
}

// Returns the distinct rows of the trainable tables, table after table; their summed gradients, in
// one flat tensor; and the number of rows of each table. The tables may lie anywhere.
// `known_size` is empty, or has the lengths of the first two, for which a GPU then need not wait.
std::tuple<Tensor, Tensor, Tensor> row_gradients(
    const std::vector<Tensor>& buffers, const Tensor& tables, const Tensor& feature_tables,
    const Tensor& indices, const Tensor& offsets, const OptionalTensor& per_sample_weights,
    const std::vector<int64_t>& batch_sizes, int64_t pooling_mode, const Tensor& output_gradient,
    std::optional<double> max_gradient, const std::vector<int64_t>& known_size) {
  Call call({buffers, tables, feature_tables, indices, offsets, per_sample_weights, batch_sizes,
             pooling_mode},
            {});
  call.set_output_gradient(output_gradient);
  int32_t width = 0;
  for (const Table& table : call.batch().tables) width = std::gcd(width, table.dim);

  Tensor rows;
  Tensor values;
  const Tensor counts = allocate({tables.size(0)}, ScalarType::Long, call.device());
  SparseGradientOptions options = {
      Placements(tables.size(0)), width,
      [&](GradientSize size) -> SparseGradient {
        rows = allocate({size.entries}, ScalarType::Long, call.device());
        values = allocate({size.values}, ScalarType::Float, call.device());
        return {static_cast<int64_t*>(rows.mutable_data_ptr()),
                static_cast<float*>(values.mutable_data_ptr())};
      },
      static_cast<int64_t*>(counts.mutable_data_ptr())};
  if (!known_size.empty()) options.known_size = {known_size.at(0), known_size.at(1)};
  call.backend().sparse_gradient(call.batch(), clipping_limit(max_gradient), options,
                                 call.runtime());
  return {rows, values, counts};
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
      "Tensor? row_ids=None, Tensor? grouping=None, bool skip_bad_batch=False, "
      "Tensor(c!)? non_finite_rows=None) -> ()");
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

// The ops of `_tbe` are for the Python module alone, and may change with it.
STABLE_TORCH_LIBRARY_FRAGMENT(_tbe, library) {
  library.def(
      "lookup_and_group(Tensor[] buffers, Tensor tables, Tensor feature_tables, Tensor indices, "
      "Tensor offsets, Tensor? per_sample_weights, SymInt[] batch_sizes, int pooling_mode, "
      "SymInt[] output_shape, ScalarType output_dtype, int bounds_check_mode, "
      "Tensor(a!) bounds_check_warning, str optimizer, Tensor learning_rate, Tensor step, "
      "int weight_decay_mode, float weight_decay, int start_iter, float lower_bound) "
      "-> (Tensor, Tensor, Tensor)");
  library.def(
      "row_gradients(Tensor[] buffers, Tensor tables, Tensor feature_tables, Tensor indices, "
      "Tensor offsets, Tensor? per_sample_weights, SymInt[] batch_sizes, int pooling_mode, "
      "Tensor output_gradient, float? max_gradient, int[] known_size) "
      "-> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(_tbe, CompositeExplicitAutograd, library) {
  library.impl("lookup_and_group", TORCH_BOX(&lookup_and_group));
  library.impl("row_gradients", TORCH_BOX(&row_gradients));
}

STABLE_TORCH_LIBRARY_IMPL(tbe, CPU, library) { register_kernels(library); }

STABLE_TORCH_LIBRARY_IMPL(tbe, CUDA, library) { register_kernels(library); }

}  // namespace tbe::ops
