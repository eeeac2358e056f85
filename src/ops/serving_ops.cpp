// The lookup of served tables. docs/ops.md describes the arguments.
#include <torch/csrc/stable/library.h>

#include "core/errors.h"
#include "ops/call.h"
#include "ops/options.h"
#include "serving/checksums.h"

namespace tbe::ops {
namespace {

using OptionalTensor = std::optional<Tensor>;

// `sizes` may be None in place of an empty list, since AOTInductor passes an empty list as None.
Tensor lookup_packed(const std::vector<Tensor>& buffers, const Tensor& tables,
                     const Tensor& feature_tables, const Tensor& indices, const Tensor& offsets,
                     const OptionalTensor& per_sample_weights,
                     const std::optional<std::vector<int64_t>>& sizes, int64_t pooling_mode,
                     const Shape& output_shape, ScalarType output_dtype, int64_t bounds_check_mode,
                     const OptionalTensor& bounds_check_warning,
                     const OptionalTensor& checked_blocks) {
  const std::vector<int64_t> batch_sizes = sizes.value_or(std::vector<int64_t>());
  serving::Layout layout;
  Call call({buffers, tables, feature_tables, indices, offsets, per_sample_weights, batch_sizes,
             pooling_mode},
            layout);
  std::optional<serving::BlockChecker> checker;
  if (checked_blocks) {
    constexpr const char* kName = "checked_blocks";
    const int64_t bytes = buffers[0].numel();
    require_device(kName, *checked_blocks, cpu_device());
    require_type(kName, *checked_blocks, ScalarType::Byte);
    require(
        checked_blocks->is_contiguous() && checked_blocks->numel() == serving::count_blocks(bytes),
        kName, " must be contiguous, with ", serving::count_blocks(bytes), " entries");
    layout.served.checker = &checker.emplace(
        std::string_view(static_cast<const char*>(buffers[0].const_data_ptr()), bytes),
        static_cast<uint8_t*>(checked_blocks->mutable_data_ptr()));
  }
  BoundsCheck check = bounds_check(call.device(), bounds_check_mode, bounds_check_warning);
  // An error that a GPU left for later would reach another request.
  if (check.mode == BoundsMode::kRaise) check.mode = BoundsMode::kFatal;
  Tensor output = call.allocate_output(output_shape, output_dtype);
  call.backend().lookup(call.batch(), {}, check, call.runtime());
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tbe, library) {
  library.def(
      "lookup_packed(Tensor[] buffers, Tensor tables, Tensor feature_tables, Tensor indices, "
      "Tensor offsets, Tensor? per_sample_weights, SymInt[]? batch_sizes, int pooling_mode, "
      "SymInt[] output_shape, ScalarType output_dtype, int bounds_check_mode=0, "
      "Tensor(a!)? bounds_check_warning=None, Tensor(b!)? checked_blocks=None) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(tbe, CPU, library) {
  library.impl("lookup_packed", TORCH_BOX(&lookup_packed));
}

STABLE_TORCH_LIBRARY_IMPL(tbe, CUDA, library) {
  library.impl("lookup_packed", TORCH_BOX(&lookup_packed));
}

}  // namespace tbe::ops
