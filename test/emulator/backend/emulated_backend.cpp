// The CUDA back end on host memory. What a kernel must write before anyone reads it holds poison.
#include "cuda_backend.h"
#include "emulator/emulator.h"

namespace tbe::emulator {
namespace {

class PoisoningRuntime final : public Runtime {
 public:
  explicit PoisoningRuntime(Runtime& runtime) : runtime_(runtime) {}

  [[nodiscard]] int thread_count() const override { return runtime_.thread_count(); }

  void run_workers(int workers, const std::function<void(int)>& work) override {
    runtime_.run_workers(workers, work);
  }

  [[nodiscard]] int device_index() const override { return runtime_.device_index(); }
  [[nodiscard]] void* stream() const override { return runtime_.stream(); }

  void* allocate_scratch(size_t bytes) override {
    void* memory = runtime_.allocate_scratch(bytes);
    poison(memory, bytes);
    return memory;
  }

  void warn(const std::string& message) override { runtime_.warn(message); }

 private:
  Runtime& runtime_;
};

class EmulatedBackend final : public Backend {
 public:
  void lookup(const Batch& batch, const ReadOptions& read, const BoundsCheck& check,
              Runtime& runtime) const override {
    poison(batch.output.data, batch.output_bytes());
    PoisoningRuntime poisoning(runtime);
    cuda::backend().lookup(batch, read, check, poisoning);
  }

  void update(const Batch& batch, float max_gradient, const UpdateOptions& options,
              Runtime& runtime) const override {
    PoisoningRuntime poisoning(runtime);
    cuda::backend().update(batch, max_gradient, options, poisoning);
  }

  void sparse_gradient(const Batch& batch, float max_gradient, const SparseGradientOptions& options,
                       Runtime& runtime) const override {
    SparseGradientOptions poisoned = options;
    poisoned.allocate = [&](int64_t entries) {
      const SparseGradient gradient = options.allocate(entries);
      poison(gradient.indices, entries * sizeof(int64_t));
      poison(gradient.values, entries * options.width * sizeof(float));
      return gradient;
    };
    PoisoningRuntime poisoning(runtime);
    cuda::backend().sparse_gradient(batch, max_gradient, poisoned, poisoning);
  }

  void* address_of_host_memory(void* memory, Runtime& runtime) const override {
    return cuda::backend().address_of_host_memory(memory, runtime);
  }

  void sample_weight_gradient(const Batch& batch, float max_gradient, const ReadOptions& read,
                              const bool* wanted, float* gradient,
                              Runtime& runtime) const override {
    poison(gradient, batch.ids.indices.size * sizeof(float));
    PoisoningRuntime poisoning(runtime);
    cuda::backend().sample_weight_gradient(batch, max_gradient, read, wanted, gradient, poisoning);
  }
};

}  // namespace
}  // namespace tbe::emulator

extern "C" TBE_EXPORT const tbe::Backend* tbe_emulated_backend() {
  static const tbe::emulator::EmulatedBackend backend;
  return &backend;
}
