#pragma once

#include "core/backend.h"
#include "ops/runtime.h"
#include "ops/table_layout.h"

namespace tbe::ops {

// The arguments that all ops begin with.
struct BatchArguments {
  const std::vector<Tensor>& buffers;
  const Tensor& tables;
  const Tensor& feature_tables;
  const Tensor& indices;
  const Tensor& offsets;
  const std::optional<Tensor>& per_sample_weights;
  const std::vector<int64_t>& batch_sizes;
  int64_t pooling_mode;
};

// One call of an op: validates its batch, and keeps alive what the batch points to.
class Call {
 public:
  Call(const BatchArguments& arguments, const Quantities& quantities);

  // For served tables, which it reads into `layout`.
  Call(const BatchArguments& arguments, serving::Layout& layout);

  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] const Batch& batch() const { return batch_; }
  [[nodiscard]] const Shape& output_shape() const { return output_shape_; }
  [[nodiscard]] int64_t features() const { return static_cast<int64_t>(feature_tables_.size()); }
  [[nodiscard]] const Backend& backend() const { return runtime_.backend(); }
  [[nodiscard]] TorchRuntime& runtime() { return runtime_; }

  // One of the next two completes the batch.
  Tensor allocate_output(const Shape& shape, ScalarType type);
  void set_output_gradient(const Tensor& gradient);

  void set_grouping(Grouping* grouping) { batch_.grouping = grouping; }

  // Ids are checked once, so nothing may change them during the call.
  void require_ids_outside(const std::vector<Tensor>& buffers) const;

 private:
  void read_ids(const BatchArguments& arguments);
  IntArray read_integers(const char* name, const Tensor& tensor);
  void read_sample_weights(const Tensor& weights);
  [[nodiscard]] Shape fixed_output_shape() const;
  [[nodiscard]] Shape variable_output_shape() const;
  void set_output(const Tensor& output, DType dtype);
  const void* keep(const char* name, Tensor tensor);

  Device device_;
  TorchRuntime runtime_;
  const std::vector<int64_t>& batch_sizes_;
  std::vector<int32_t> feature_tables_;
  std::vector<Tensor> kept_;
  Batch batch_;
  Shape output_shape_;
};

}  // namespace tbe::ops
