#include "ops/tensors.h"

#include "core/errors.h"
#include "core/size_limits.h"
#include "host/pages.h"

namespace tbe::ops {
namespace {

// Offloading and FSDP shrink a tensor's storage, and leave its shape as it was.
bool has_memory(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  int64_t last = tensor.storage_offset();
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 0) return true;
    last += (sizes[axis] - 1) * strides[axis];
  }
  int64_t bytes = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  return last < bytes / static_cast<int64_t>(tensor.element_size());
}

}  // namespace

std::string to_text(ScalarType type) {
  switch (type) {
    case ScalarType::Float:
      return "float32";
    case ScalarType::Double:
      return "float64";
    case ScalarType::Half:
      return "float16";
    case ScalarType::BFloat16:
      return "bfloat16";
    case ScalarType::Short:
      return "int16";
    case ScalarType::Int:
      return "int32";
    case ScalarType::Long:
      return "int64";
    case ScalarType::Bool:
      return "bool";
    default:
      return torch::headeronly::toString(type);
  }
}

std::string to_text(const Device& device) {
  if (device.is_cuda()) return concatenate("cuda:", device.index());
  return device.is_cpu() ? "cpu" : "another device";
}

std::string to_text(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += concatenate(text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

Shape shape_of(const Tensor& tensor) { return tensor.sizes().vec(); }

Device cpu_device() { return {torch::headeronly::DeviceType::CPU}; }

DType float_dtype(const char* name, ScalarType type) {
  if (type == ScalarType::Float) return DType::kFloat32;
  if (type == ScalarType::Half) return DType::kFloat16;
  if (type == ScalarType::BFloat16) return DType::kBFloat16;
  refuse(name, " must be float32, float16 or bfloat16, not ", to_text(type));
}

void require_device(const char* name, const Tensor& tensor, const Device& device) {
  require(tensor.defined(), name, " must be a tensor");
  if (device.is_cpu() ? !tensor.is_cpu() : tensor.device() != device) {
    refuse(name, " must be on ", to_text(device), ", not ", to_text(tensor.device()));
  }
  require(has_memory(tensor), name,
          " must have memory for all elements, but its storage was shrunk");
}

const void* aligned_address(const char* name, const Tensor& tensor) {
  const void* data = tensor.const_data_ptr();
  require(reinterpret_cast<uintptr_t>(data) % tensor.element_size() == 0, name,
          " is not aligned to its elements");
  return data;
}

void require_rank(const char* name, const Tensor& tensor, int64_t rank) {
  if (tensor.dim() == rank) return;
  refuse(name, " must be ", rank, "-D, not of shape ", to_text(shape_of(tensor)));
}

void require_type(const char* name, const Tensor& tensor, ScalarType type) {
  if (tensor.scalar_type() == type) return;
  refuse(name, " must be ", to_text(type), ", not ", to_text(tensor.scalar_type()));
}

Tensor as_contiguous(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

Tensor as_integers(const char* name, const Tensor& tensor, const Device& device) {
  require_device(name, tensor, device);
  require_rank(name, tensor, 1);
  const ScalarType type = tensor.scalar_type();
  if (type != ScalarType::Long && type != ScalarType::Int) {
    refuse(name, " must be int32 or int64, not ", to_text(type));
  }
  require(tensor.numel() <= kMaxIds, name, " has ", tensor.numel(),
          " entries; allowed are at most ", kMaxIds);
  return as_contiguous(tensor);
}

IntArray int_array(const char* name, const Tensor& integers) {
  return {aligned_address(name, integers), integers.numel(),
          integers.scalar_type() == ScalarType::Long};
}

void* scalar_address(const char* name, const Tensor& tensor, ScalarType type,
                     const Device& device) {
  require_device(name, tensor, device);
  require_type(name, tensor, type);
  require(tensor.numel() == 1, name, " must have one element, not ", tensor.numel());
  aligned_address(name, tensor);
  return tensor.mutable_data_ptr();
}

Tensor allocate(const Shape& shape, ScalarType type, const Device& device) {
  Shape strides(shape.size());
  int64_t elements = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = greater<int64_t>(elements, 1);
    elements *= shape[axis];
  }
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  const auto type_code = to<int32_t>(from(type));
  const size_t bytes = elements * aoti_torch_dtype_element_size(type_code);
  if (device.is_cpu() && bytes >= host::kHugePageBytes / 2) {
    return torch::stable::from_blob(host::acquire_block(bytes), shape, strides, device, type,
                                    host::release_block);
  }
  // Unlike the call below, this keeps torch's message about memory that has run out.
  if (!device.is_cpu()) return torch::stable::empty(shape, type, std::nullopt, device);
  // Not through the dispatcher, which takes as long as a small lookup.
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(static_cast<int64_t>(shape.size()), shape.data(),
                                                  strides.data(), type_code,
                                                  aoti_torch_device_type_cpu(), -1, &handle));
  return Tensor(handle);
}

}  // namespace tbe::ops
