#include "cpu/backend.h"

#include <cstdlib>
#include <string_view>

#include "core/errors.h"
#include "cpu/backward.h"
#include "cpu/bucketize.h"
#include "cpu/features.h"
#include "cpu/forward.h"
#include "cpu/messages.h"
#include "cpu/repair.h"
#include "cpu/rows.h"

namespace tbe::cpu {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Kernels& kernels) : kernels_(kernels) {}

  void lookup(const Batch& batch, const ReadOptions& read, const BoundsCheck& check,
              Runtime& runtime) const override {
    cpu::lookup(kernels_, batch, read, check, runtime);
  }

  void update(const Batch& batch, float max_gradient, const UpdateOptions& options,
              Runtime& runtime) const override {
    require(!options.skips_bad_batch, "skip_bad_batch is for CUDA; on the CPU, the lookup raises");
    cpu::update(kernels_, batch, max_gradient, options, runtime);
  }

  void sparse_gradient(const Batch& batch, float max_gradient, const SparseGradientOptions& options,
                       Runtime& runtime) const override {
    cpu::sparse_gradient(kernels_, batch, max_gradient, options, runtime);
  }

  void sample_weight_gradient(const Batch& batch, float max_gradient, const ReadOptions& read,
                              const bool* wanted, float* gradient,
                              Runtime& runtime) const override {
    cpu::sample_weight_gradient(kernels_, batch, max_gradient, read, wanted, gradient, runtime);
  }

  Faults repair(const Batch& batch, bool reports_faults, const RepairedIds& result,
                Runtime& /*runtime*/) const override {
    return cpu::repair(batch, reports_faults, result);
  }

  void pack_features(const std::vector<FeatureIds>& features, Runtime& runtime) const override {
    cpu::pack_features(features, runtime);
  }

  void bucketize(const Batch& batch, const Bucketing& bucketing, const Buckets& result,
                 Runtime& runtime) const override {
    cpu::bucketize(batch, bucketing, result, runtime);
  }

  void copy_words(const std::vector<WordCopy>& copies, Runtime& /*runtime*/) const override {
    cpu::copy_words(copies);
  }

  void unpack_outputs(const OutputParts& parts, Runtime& runtime) const override {
    cpu::unpack_outputs(kernels_, parts, runtime);
  }

  void pack_gradients(const OutputParts& parts, float factor, Runtime& runtime) const override {
    cpu::pack_gradients(kernels_, parts, factor, runtime);
  }

  void apply_decay(const PendingDecay& pending, Runtime& runtime) const override {
    cpu::apply_decay(pending, runtime);
  }

  SlotCopy::Finish copy_slots(const SlotCopy& copy, Runtime& /*runtime*/) const override {
    cpu::copy_slots(copy);
    return nullptr;
  }

 private:
  const Kernels& kernels_;
};

std::vector<Isa> detect_isas() {
  std::vector<Isa> all;
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi2");  // every such processor has F16C
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  all.push_back({"avx512", &avx512::kKernels, has_avx512});
  all.push_back({"avx2", &avx2::kKernels, has_avx2});
#endif
  all.push_back({"baseline", &baseline::kKernels, true});
  return all;
}

}  // namespace

const std::vector<Isa>& isas() {
  static const std::vector<Isa> all = detect_isas();
  return all;
}

const Isa& choose_isa(const char* name) {
  const std::string_view wanted = name == nullptr ? "" : name;
  std::string choices;
  for (const Isa& isa : isas()) {
    if (!isa.is_supported) continue;
    if (wanted.empty() || wanted == isa.name) return isa;
    choices += concatenate(choices.empty() ? "" : ", ", isa.name);
  }
  refuse("TBE_CPU_ISA is '", wanted, "', but this processor can run only: ", choices);
}

const Isa& isa_in_use() {
  static const Isa& isa = choose_isa(std::getenv("TBE_CPU_ISA"));
  return isa;
}

std::unique_ptr<Backend> make_backend(const Kernels& kernels) {
  return std::make_unique<CpuBackend>(kernels);
}

}  // namespace tbe::cpu
