// Checked access to tensors, through LibTorch's stable ABI.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "core/batch.h"

namespace tbe::ops {

using torch::headeronly::ScalarType;
using torch::stable::Device;
using torch::stable::Tensor;
using Shape = std::vector<int64_t>;

std::string to_text(ScalarType type);
std::string to_text(const Device& device);
std::string to_text(const Shape& shape);

Shape shape_of(const Tensor& tensor);
Device cpu_device();

DType float_dtype(const char* name, ScalarType type);
// Also that the memory is there.
void require_device(const char* name, const Tensor& tensor, const Device& device);
void require_rank(const char* name, const Tensor& tensor, int64_t rank);
void require_type(const char* name, const Tensor& tensor, ScalarType type);

const void* aligned_address(const char* name, const Tensor& tensor);

// The tensor itself if it is contiguous, else a copy.
Tensor as_contiguous(const Tensor& tensor);

// Ids or offsets, checked and contiguous; and then as the kernels read them.
Tensor as_integers(const char* name, const Tensor& tensor, const Device& device);
IntArray int_array(const char* name, const Tensor& integers);

// The address of a tensor's only element, after checking its type and device.
void* scalar_address(const char* name, const Tensor& tensor, ScalarType type, const Device& device);

// Uninitialised and contiguous.
Tensor allocate(const Shape& shape, ScalarType type, const Device& device);

}  // namespace tbe::ops
