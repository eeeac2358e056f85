// Embedding tables that are looked up in one call and updated in its backward pass.
#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tbe/detail/archive.h"
#include "tbe/detail/autograd.h"
#include "tbe/detail/optimizer.h"
#include "tbe/detail/state_dict.h"
#include "tbe/options.h"

namespace tbe {

// Errors are std::exceptions. Threads may share a module only while none of them trains it.
class TableBatchedEmbeddingBagsImpl final
    : public torch::nn::Cloneable<TableBatchedEmbeddingBagsImpl> {
 public:
  // The weights start at zero. The seed of stochastic rounding comes from torch's generator.
  explicit TableBatchedEmbeddingBagsImpl(TableBatchedEmbeddingBagsOptions options);

  // The output's backward updates the tables or, with optimizer "none", adds a sparse FP32
  // gradient to the parameter "weights".
  at::Tensor forward(const at::Tensor& indices, const at::Tensor& offsets,
                     const ForwardOptions& options = {}) const;

  // With the current learning rate, output dtype and device.
  [[nodiscard]] const TableBatchedEmbeddingBagsOptions& options() const { return options_; }

  // A [rows, dim] view of each table.
  [[nodiscard]] std::vector<at::Tensor> split_embedding_weights() const;

  // For each table, a view of each state, with prev_iter last.
  [[nodiscard]] std::vector<std::vector<at::Tensor>> split_optimizer_states() const;

  void init_embedding_weights_uniform(double low, double high);

  // Takes effect at the next forward call.
  void set_learning_rate(double learning_rate);

  // The number of updates applied so far. Reading it waits for the GPU.
  [[nodiscard]] int64_t optimizer_step() const;
  void set_optimizer_step(int64_t step);

  // The bad indices and offsets that kWarning has counted. Waits for the GPU.
  [[nodiscard]] int64_t bounds_check_warning() const { return warnings_.item<int64_t>(); }

  // Tensors move but are never cast: a dtype changes only that of the output.
  void to(at::Device device, at::ScalarType dtype, bool non_blocking = false) override;
  void to(at::ScalarType dtype, bool non_blocking = false) override;
  void to(at::Device device, bool non_blocking = false) override;

  // An archive holds weights, states, step, learning rate and seed. One that does not fit is
  // refused before anything changes.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  // Loads the same from a state dict of Python's TableBatchedEmbeddingBags, as torch::pickle_load
  // returns it. `prefix` starts that module's keys in a model's dict. Tables go by position.
  void load_state_dict(const c10::IValue& state_dict, const std::string& prefix = "");

  [[nodiscard]] std::shared_ptr<torch::nn::Module> clone(
      const std::optional<at::Device>& device = std::nullopt) const override;

  void pretty_print(std::ostream& stream) const override;

 private:
  friend class torch::nn::Cloneable<TableBatchedEmbeddingBagsImpl>;

  void reset() override;
  void register_tensors();
  void rehearse_step() const;
  void raise_late_error() const;
  [[nodiscard]] c10::intrusive_ptr<detail::Lookup> prepare_lookup() const;
  [[nodiscard]] std::vector<int64_t> flat_batch_sizes(const ForwardOptions& options) const;
  [[nodiscard]] detail::NamedTensors saved_tensors() const;
  void restore(const detail::NamedTensors& saved);

  TableBatchedEmbeddingBagsOptions options_;
  std::vector<detail::Quantity> quantities_;
  ops::UpdateOptions update_;
  ops::Layout layout_;  // with a buffer per quantity
  at::Tensor parameter_;
  at::Tensor learning_rate_;
  at::Tensor step_;
  at::Tensor seed_;
  at::Tensor warnings_;
};

TORCH_MODULE(TableBatchedEmbeddingBags);

}  // namespace tbe

#include "tbe/detail/module_inl.h"
