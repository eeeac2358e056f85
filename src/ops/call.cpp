#include "ops/call.h"

#include "core/errors.h"
#include "core/size_limits.h"

namespace tbe::ops {
namespace {

// Buffers in host memory can serve a GPU too, so only the indices tell if there are no others.
Device device_of(const BatchArguments& arguments) {
  require(!arguments.buffers.empty(), "buffers must hold at least one tensor");
  for (const Tensor& buffer : arguments.buffers) {
    require(buffer.defined(), "each of buffers must be a tensor");
    if (!buffer.is_cpu()) return buffer.device();
  }
  const Tensor& indices = arguments.indices;
  return indices.defined() && indices.is_cuda() ? indices.device() : cpu_device();
}

}  // namespace

Call::Call(const BatchArguments& arguments, const Quantities& quantities)
    : device_(device_of(arguments)), runtime_(device_), batch_sizes_(arguments.batch_sizes) {
  batch_.tables = read_tables(arguments.buffers, arguments.tables, quantities, runtime_);
  read_ids(arguments);
}

Call::Call(const BatchArguments& arguments, serving::Layout& layout)
    : device_(device_of(arguments)), runtime_(device_), batch_sizes_(arguments.batch_sizes) {
  layout = read_served_tables(arguments.buffers, arguments.tables, device_);
  batch_.tables = std::move(layout.tables);
  batch_.served = &layout.served;
  read_ids(arguments);
}

void Call::read_ids(const BatchArguments& arguments) {
  require(0 <= arguments.pooling_mode && arguments.pooling_mode <= 2, "pooling_mode is ",
          arguments.pooling_mode, "; allowed are 0 (SUM), 1 (MEAN) and 2 (NONE)");
  batch_.ids.pooling = static_cast<Pooling>(arguments.pooling_mode);
  feature_tables_ = read_feature_tables(arguments.feature_tables, batch_.tables.size());

  kept_.reserve(4);
  batch_.ids.indices = read_integers("indices", arguments.indices);
  batch_.ids.offsets = read_integers("offsets", arguments.offsets);
  require_bag_counts(batch_.ids, features(), batch_sizes_);
  if (arguments.per_sample_weights) read_sample_weights(*arguments.per_sample_weights);
  output_shape_ = batch_sizes_.empty() ? fixed_output_shape() : variable_output_shape();
}

const void* Call::keep(const char* name, Tensor tensor) {
  const void* data = aligned_address(name, tensor);
  kept_.push_back(std::move(tensor));
  return data;
}

IntArray Call::read_integers(const char* name, const Tensor& tensor) {
  return int_array(name, kept_.emplace_back(as_integers(name, tensor, device_)));
}

void Call::read_sample_weights(const Tensor& weights) {
  constexpr const char* kName = "per_sample_weights";
  require(batch_.ids.pooling != Pooling::kSequence, kName, " needs pooling_mode SUM or MEAN");
  require_device(kName, weights, device_);
  require_rank(kName, weights, 1);
  require(weights.numel() == batch_.ids.indices.size, kName, " has ", weights.numel(),
          " entries, but indices has ", batch_.ids.indices.size);
  const bool is_float32 = float_dtype(kName, weights.scalar_type()) == DType::kFloat32;
  batch_.ids.sample_weights = static_cast<const float*>(keep(
      kName, as_contiguous(is_float32 ? weights : torch::stable::to(weights, ScalarType::Float))));
}

Shape Call::fixed_output_shape() const {
  if (batch_.ids.pooling == Pooling::kSequence) {
    const int dim = batch_.tables[0].dim;
    for (size_t table = 0; table < batch_.tables.size(); ++table) {
      require(batch_.tables[table].dim == dim, "pooling_mode NONE needs equal dims, but table ",
              table, " has ", batch_.tables[table].dim, " and table 0 has ", dim);
    }
    return {batch_.ids.indices.size, dim};
  }
  int64_t width = 0;
  for (const int32_t table : feature_tables_) width += batch_.tables[table].dim;
  return {batch_.ids.bags() / features(), width};
}

Shape Call::variable_output_shape() const {
  require(batch_.ids.pooling != Pooling::kSequence,
          "batch_size_per_feature_per_rank needs pooling_mode SUM or MEAN");
  const size_t ranks = batch_sizes_.size() / features();
  int64_t elements = 0;
  for (size_t block = 0; block < batch_sizes_.size(); ++block) {
    elements += batch_sizes_[block] * batch_.tables[feature_tables_[block / ranks]].dim;
  }
  return {elements};
}

void Call::set_output(const Tensor& output, DType dtype) {
  batch_.output = {const_cast<void*>(keep("the output's gradient", output)), dtype};
  batch_.segments =
      batch_sizes_.empty()
          ? fixed_segments(batch_.tables, feature_tables_, batch_.ids.bags() / features(),
                           batch_.ids.pooling, output.stride(0))
          : variable_segments(batch_.tables, feature_tables_, batch_sizes_);
}

Tensor Call::allocate_output(const Shape& shape, ScalarType type) {
  if (shape != output_shape_) {
    refuse("output_shape is ", to_text(shape), ", but this batch gives ", to_text(output_shape_));
  }
  const DType dtype = float_dtype("output_dtype", type);
  Tensor output = allocate(shape, type, device_);
  set_output(output, dtype);
  return output;
}

void Call::set_output_gradient(const Tensor& gradient) {
  constexpr const char* kName = "output_gradient";
  require_device(kName, gradient, device_);
  if (!gradient.sizes().equals(output_shape_)) {
    refuse(kName, " has shape ", to_text(shape_of(gradient)), ", but this batch gives ",
           to_text(output_shape_));
  }
  const DType dtype = float_dtype(kName, gradient.scalar_type());
  // The gradient of a concatenation has whole rows at a wider stride, and needs no copy.
  const bool has_whole_rows = gradient.dim() == 2 && gradient.stride(1) == 1;
  set_output(has_whole_rows ? gradient : as_contiguous(gradient), dtype);
}

void Call::require_ids_outside(const std::vector<Tensor>& buffers) const {
  for (const Tensor& buffer : buffers) {
    const auto start = reinterpret_cast<uintptr_t>(buffer.const_data_ptr());
    const uintptr_t end = start + buffer.numel() * buffer.element_size();
    for (const IntArray& ids : {batch_.ids.indices, batch_.ids.offsets}) {
      const auto first = reinterpret_cast<uintptr_t>(ids.data);
      const uintptr_t last = first + ids.size * (ids.is_64_bit ? 8 : 4);
      require(greater(start, first) >= lesser(end, last),
              "indices and offsets must not share memory with buffers, which this call writes");
    }
  }
}

}  // namespace tbe::ops
