// The module's private ops on rows, outside a step.
#include <torch/csrc/stable/library.h>

#include "core/errors.h"
#include "ops/options.h"

namespace tbe::ops {
namespace {

// `tables` describes one table, and `row_ids` is as for the update. `table_index` is the table's
// position in its module, which sets its random bits apart from those of the others.
void apply_decay(const std::vector<Tensor>& buffers, const Tensor& tables,
                 const std::optional<Tensor>& row_ids, int64_t table_index,
                 const Tensor& learning_rate, const Tensor& step, const std::optional<Tensor>& seed,
                 double weight_decay, int64_t start_iter, double lower_bound) {
  TorchRuntime runtime(step.device());
  const std::vector<Table> described =
      read_tables(buffers, tables, {nullptr, true, row_ids ? &*row_ids : nullptr}, runtime);
  require(described.size() == 1, "tables must describe one table, not ", described.size());
  const PendingDecay pending = {described[0], static_cast<int32_t>(table_index),
                                global_decay(true, {weight_decay, start_iter, lower_bound}),
                                read_clock(learning_rate, step, runtime.device()),
                                read_seed(seed, runtime.device())};
  runtime.backend().apply_decay(pending, runtime);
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

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_tbe, library) {
  library.def(
      "apply_decay(Tensor(a!)[] buffers, Tensor tables, Tensor? row_ids, int table_index, "
      "Tensor learning_rate, Tensor step, Tensor? seed, float weight_decay, int start_iter, "
      "float lower_bound) -> ()");
  library.def("device_view(Tensor pinned, Tensor like) -> Tensor");
  library.def("raise_late_error(Tensor weights) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(_tbe, CompositeExplicitAutograd, library) {
  library.impl("apply_decay", TORCH_BOX(&apply_decay));
  library.impl("device_view", TORCH_BOX(&device_view));
  library.impl("raise_late_error", TORCH_BOX(&raise_late_error));
}

}  // namespace tbe::ops
