#include "calls.cuh"
#include "cuda_backend.h"
#include "mailbox.cuh"

namespace tbe::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  void lookup(const Batch& batch, const ReadOptions& read, const BoundsCheck& check,
              Runtime& runtime) const override {
    cuda::lookup(Stream(runtime), batch, read, check);
  }

  std::unique_ptr<Grouping> lookup_and_group(const Batch& batch, const ReadOptions& read,
                                             const BoundsCheck& check, const SavedRate& rate,
                                             Runtime& runtime) const override {
    return cuda::lookup_and_group(Stream(runtime), batch, read, check, rate);
  }

  void update(const Batch& batch, float max_gradient, const UpdateOptions& options,
              Runtime& runtime) const override {
    cuda::update(Stream(runtime), batch, max_gradient, options);
  }

  void sparse_gradient(const Batch& batch, float max_gradient, const SparseGradientOptions& options,
                       Runtime& runtime) const override {
    cuda::sparse_gradient(Stream(runtime), batch, max_gradient, options);
  }

  Faults repair(const Batch& batch, bool reports_faults, const RepairedIds& result,
                Runtime& runtime) const override {
    return cuda::repair(Stream(runtime), batch, reports_faults, result);
  }

  void pack_features(const std::vector<FeatureIds>& features, Runtime& runtime) const override {
    cuda::pack_features(Stream(runtime), features);
  }

  void bucketize(const Batch& batch, const Bucketing& bucketing, const Buckets& result,
                 Runtime& runtime) const override {
    cuda::bucketize(Stream(runtime), batch, bucketing, result);
  }

  void copy_words(const std::vector<WordCopy>& copies, Runtime& runtime) const override {
    cuda::copy_words(Stream(runtime), copies);
  }

  void unpack_outputs(const OutputParts& parts, Runtime& runtime) const override {
    cuda::unpack_outputs(Stream(runtime), parts);
  }

  void pack_gradients(const OutputParts& parts, float factor, Runtime& runtime) const override {
    cuda::pack_gradients(Stream(runtime), parts, factor);
  }

  void apply_decay(const PendingDecay& pending, Runtime& runtime) const override {
    cuda::apply_decay(Stream(runtime), pending);
  }

  SlotCopy::Finish copy_slots(const SlotCopy& copy, Runtime& runtime) const override {
    return cuda::copy_slots(Stream(runtime), copy);
  }

  [[nodiscard]] const DeviceCacheCalls* device_cache() const override {
    return &device_cache_calls();
  }

  void raise_late_error(const void* weights, Runtime& runtime) const override {
    const Stream stream(runtime);
    if (!stream.is_capturing()) check(cudaStreamSynchronize(stream.handle()), "finish its work");
    raise_error_in(mailbox_of(weights));
  }

  void* address_of_host_memory(void* memory, Runtime& runtime) const override {
    const Stream selects_the_device(runtime);
    void* on_device = nullptr;
    if (cudaHostGetDevicePointer(&on_device, memory, 0) == cudaSuccess) return on_device;
    cudaGetLastError();
    return nullptr;
  }

  void sample_weight_gradient(const Batch& batch, float max_gradient, const ReadOptions& read,
                              const bool* wanted, float* gradient,
                              Runtime& runtime) const override {
    cuda::sample_weight_gradient(Stream(runtime), batch, max_gradient, read, wanted, gradient);
  }
};

}  // namespace

const Backend& backend() {
  static const CudaBackend instance;
  return instance;
}

}  // namespace tbe::cuda
