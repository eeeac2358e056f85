// The CUDA back end on host memory. What a kernel must write before anyone reads it holds poison.
#include "cuda_backend.h"
#include "emulator/emulator.h"

namespace tbe::emulator {
namespace {

// Stands for torch's current stream.
cudaStream_t main_stream() {
  static cudaStream_t stream = [] {
    cudaStream_t created = nullptr;
    cudaStreamCreateWithPriority(&created, cudaStreamNonBlocking, 0);
    return created;
  }();
  return stream;
}

class EmulatedRuntime final : public Runtime {
 public:
  explicit EmulatedRuntime(Runtime& runtime) : runtime_(runtime) {}

  [[nodiscard]] int thread_count() const override { return runtime_.thread_count(); }

  void run_workers(int workers, const std::function<void(int)>& work) override {
    runtime_.run_workers(workers, work);
  }

  [[nodiscard]] int device_index() const override { return runtime_.device_index(); }
  [[nodiscard]] void* stream() const override { return main_stream(); }

  // Like torch's allocator, this gives dropped memory to the next work on the main stream.
  std::shared_ptr<void> allocate_scratch(size_t bytes) override {
    const std::shared_ptr<void> memory = runtime_.allocate_scratch(bytes);
    poison(memory.get(), bytes);
    return {memory.get(), [memory, bytes](void* /*address*/) {
              defer(main_stream(), [memory, bytes] { poison(memory.get(), bytes); });
            }};
  }

  void warn(const std::string& message) override { runtime_.warn(message); }

 private:
  Runtime& runtime_;
};

// The caller's tensors are in host memory and may be read or freed at once, so the main stream
// finishes before a call returns. A side stream goes only as far as the main one waits for.
template <class Call>
void run(Runtime& runtime, Call&& call) {
  EmulatedRuntime emulated(runtime);
  try {
    call(emulated);
  } catch (...) {
    finish(main_stream());
    throw;
  }
  finish(main_stream());
}

class EmulatedCacheCalls final : public DeviceCacheCalls {
 public:
  void acquire(const DeviceCache& cache, const Batch& batch, const BoundsCheck& check,
               const BatchInSlots& result, Runtime& runtime) const override {
    poison(result.indices, batch.ids.indices.size * sizeof(int64_t));
    poison(result.offsets, batch.ids.offsets.size * sizeof(int64_t));
    run(runtime, [&](Runtime& emulated) { calls_.acquire(cache, batch, check, result, emulated); });
  }

  std::unique_ptr<StartedWork> prefetch(const DeviceCache& cache, const Batch& batch,
                                        Runtime& runtime) const override {
    std::unique_ptr<StartedWork> work;
    run(runtime, [&](Runtime& emulated) { work = calls_.prefetch(cache, batch, emulated); });
    return work;
  }

  void flush(const DeviceCache& cache, Runtime& runtime) const override {
    run(runtime, [&](Runtime& emulated) { calls_.flush(cache, emulated); });
  }

 private:
  const DeviceCacheCalls& calls_ = *cuda::backend().device_cache();
};

class EmulatedBackend final : public Backend {
 public:
  void lookup(const Batch& batch, const ReadOptions& read, const BoundsCheck& check,
              Runtime& runtime) const override {
    poison(batch.output.data, batch.output_bytes());
    run(runtime, [&](Runtime& emulated) { cuda::backend().lookup(batch, read, check, emulated); });
  }

  std::unique_ptr<Grouping> lookup_and_group(const Batch& batch, const ReadOptions& read,
                                             const BoundsCheck& check, const SavedRate& rate,
                                             Runtime& runtime) const override {
    poison(batch.output.data, batch.output_bytes());
    poison(rate.copy, sizeof(*rate.copy));
    std::unique_ptr<Grouping> grouping;
    run(runtime, [&](Runtime& emulated) {
      grouping = cuda::backend().lookup_and_group(batch, read, check, rate, emulated);
    });
    return grouping;
  }

  void update(const Batch& batch, float max_gradient, const UpdateOptions& options,
              Runtime& runtime) const override {
    run(runtime,
        [&](Runtime& emulated) { cuda::backend().update(batch, max_gradient, options, emulated); });
  }

  void sparse_gradient(const Batch& batch, float max_gradient, const SparseGradientOptions& options,
                       Runtime& runtime) const override {
    if (options.entry_counts != nullptr)
      poison(options.entry_counts, batch.tables.size() * sizeof(int64_t));
    SparseGradientOptions poisoned = options;
    poisoned.allocate = [&](GradientSize size) {
      const SparseGradient gradient = options.allocate(size);
      poison(gradient.entries, size.entries * sizeof(int64_t));
      poison(gradient.values, size.values * sizeof(float));
      return gradient;
    };
    run(runtime, [&](Runtime& emulated) {
      cuda::backend().sparse_gradient(batch, max_gradient, poisoned, emulated);
    });
  }

  Faults repair(const Batch& batch, bool reports_faults, const RepairedIds& result,
                Runtime& runtime) const override {
    poison(result.indices, batch.ids.indices.size * sizeof(int64_t));
    poison(result.offsets, batch.ids.offsets.size * sizeof(int64_t));
    Faults faults;
    run(runtime, [&](Runtime& emulated) {
      faults = cuda::backend().repair(batch, reports_faults, result, emulated);
    });
    return faults;
  }

  void bucketize(const Batch& batch, const Bucketing& bucketing, const Buckets& result,
                 Runtime& runtime) const override {
    const int64_t ids = batch.ids.indices.size;
    poison(result.ids, ids * (result.ids_are_64_bit ? sizeof(int64_t) : sizeof(int32_t)));
    for (int32_t* array :
         {result.part_starts, result.part_rows, result.parts_of_ids, result.places}) {
      if (array != nullptr) poison(array, ids * sizeof(int32_t));
    }
    poison(result.offsets, batch.ids.offsets.size * sizeof(int64_t));
    poison(result.faults, sizeof(int64_t));
    poison(result.distinct_rows, bucketing.replicas * sizeof(int64_t));
    poison(result.sizes, bucketing.buckets * sizeof(BucketSize));
    run(runtime,
        [&](Runtime& emulated) { cuda::backend().bucketize(batch, bucketing, result, emulated); });
  }

  void pack_features(const std::vector<FeatureIds>& features, Runtime& runtime) const override {
    for (const FeatureIds& feature : features) {
      poison(feature.indices, feature.ids.size * sizeof(int64_t));
      poison(feature.offsets, feature.bags * sizeof(int64_t));
      if (feature.weights != nullptr) poison(feature.weights, feature.ids.size * sizeof(float));
    }
    run(runtime, [&](Runtime& emulated) { cuda::backend().pack_features(features, emulated); });
  }

  void copy_words(const std::vector<WordCopy>& copies, Runtime& runtime) const override {
    for (const WordCopy& copy : copies) poison(copy.target, copy.count * sizeof(uint32_t));
    run(runtime, [&](Runtime& emulated) { cuda::backend().copy_words(copies, emulated); });
  }

  void unpack_outputs(const OutputParts& parts, Runtime& runtime) const override {
    for (const OutputSlice& slice : parts.slices) {
      for (int64_t row = 0; row < slice.rows; ++row) {
        poison(slice.output.at(row * slice.stride),
               int64_t{slice.width} * size_of(slice.output.dtype));
      }
    }
    run(runtime, [&](Runtime& emulated) { cuda::backend().unpack_outputs(parts, emulated); });
  }

  void pack_gradients(const OutputParts& parts, float factor, Runtime& runtime) const override {
    for (const PartBlock& block : parts.blocks) {
      poison(block.rows,
             int64_t{block.parts} * parts.slices[block.slice].width * size_of(parts.index.dtype));
    }
    run(runtime,
        [&](Runtime& emulated) { cuda::backend().pack_gradients(parts, factor, emulated); });
  }

  void apply_decay(const PendingDecay& pending, Runtime& runtime) const override {
    run(runtime, [&](Runtime& emulated) { cuda::backend().apply_decay(pending, emulated); });
  }

  SlotCopy::Finish copy_slots(const SlotCopy& copy, Runtime& runtime) const override {
    SlotCopy::Finish finish;
    run(runtime, [&](Runtime& emulated) { finish = cuda::backend().copy_slots(copy, emulated); });
    return finish;
  }

  [[nodiscard]] const DeviceCacheCalls* device_cache() const override {
    static const EmulatedCacheCalls calls;
    return &calls;
  }

  void raise_late_error(const void* weights, Runtime& runtime) const override {
    run(runtime, [&](Runtime& emulated) { cuda::backend().raise_late_error(weights, emulated); });
  }

  void* address_of_host_memory(void* memory, Runtime& runtime) const override {
    return cuda::backend().address_of_host_memory(memory, runtime);
  }

  void sample_weight_gradient(const Batch& batch, float max_gradient, const ReadOptions& read,
                              const bool* wanted, float* gradient,
                              Runtime& runtime) const override {
    poison(gradient, batch.ids.indices.size * sizeof(float));
    run(runtime, [&](Runtime& emulated) {
      cuda::backend().sample_weight_gradient(batch, max_gradient, read, wanted, gradient, emulated);
    });
  }
};

}  // namespace
}  // namespace tbe::emulator

extern "C" TBE_EXPORT const tbe::Backend* tbe_emulated_backend() {
  static const tbe::emulator::EmulatedBackend backend;
  return &backend;
}
