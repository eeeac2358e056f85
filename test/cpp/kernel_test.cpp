// Every back end at hand, through tbe::Backend.
#include <gtest/gtest.h>

#include "core/rules.h"
#include "cpu/backend.h"
#include "cpu/kernels.h"
#include "problem.h"
#include "reference_rules.h"

namespace tbe::cpu::wide {
extern const Kernels kKernels;
}

#ifdef TBE_WITH_EMULATOR
extern "C" const tbe::Backend* tbe_emulated_backend();
#endif

namespace tbe::test {
namespace {

constexpr int32_t kLargestDim = 300;
constexpr DType kDTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

struct NamedBackend {
  std::string name;
  std::shared_ptr<const Backend> backend;
};

std::ostream& operator<<(std::ostream& stream, const NamedBackend& named) {
  return stream << named.name;
}

std::vector<NamedBackend> backends() {
  std::vector<NamedBackend> all = {{"wide", cpu::make_backend(cpu::wide::kKernels)}};
  for (const cpu::Isa& isa : cpu::isas()) {
    if (isa.is_supported) all.push_back({isa.name, cpu::make_backend(*isa.kernels)});
  }
#ifdef TBE_WITH_EMULATOR
  all.push_back({"cuda_emulated", {tbe_emulated_backend(), [](const Backend* /*static*/) {}}});
#endif
  return all;
}

class Kernels : public testing::TestWithParam<NamedBackend> {
 protected:
  static const Backend& backend() { return *GetParam().backend; }

  static void check_all_ops(const ProblemSpec& spec) {
    SCOPED_TRACE(testing::Message()
                 << "dim " << spec.tables[0].dim << ", dtypes "
                 << static_cast<int>(spec.weights_dtype) << " and "
                 << static_cast<int>(spec.output_dtype) << ", pooling "
                 << static_cast<int>(spec.pooling) << ", weighted " << spec.weighted);
    Problem problem(backend(), spec);
    problem.check_lookup();
    if (spec.pooling != Pooling::kSequence) problem.check_sample_weight_gradient();
    problem.check_sparse_gradient();
    for (const auto& rule : reference_rules()) problem.check_update(rule.first);
  }
};

INSTANTIATE_TEST_SUITE_P(All, Kernels, testing::ValuesIn(backends()),
                         testing::PrintToStringParamName());

// The other options take turns, with periods that share no factor with a vector's width.
TEST_P(Kernels, EveryDimAndDType) {
  for (int32_t dim = 1; dim <= kLargestDim && !HasFailure(); ++dim) {
    for (int dtype = 0; dtype < 3; ++dtype) {
      ProblemSpec spec = {{{6, dim}}, {0, 0}, kDTypes[dtype], kDTypes[(dim / 3 + dtype) % 3]};
      spec.pooling = static_cast<Pooling>((dim + dtype) % 3);
      spec.weighted = spec.pooling != Pooling::kSequence && dim % 5 < 2;
      check_all_ops(spec);
    }
  }
}

TEST_P(Kernels, MixedDimsOnSeveralThreads) {
  for (const DType dtype : kDTypes) {
    ProblemSpec spec = {{}, {}, dtype, dtype, Pooling::kMean, /*weighted=*/true};
    for (int32_t dim = kLargestDim; dim > 0; dim -= 13) {
      spec.feature_tables.insert(spec.feature_tables.begin(),
                                 static_cast<int32_t>(spec.tables.size()));
      spec.tables.push_back({50, dim});
    }
    spec.feature_tables.push_back(3);
    spec.batch_size = 40;
    spec.threads = 3;
    check_all_ops(spec);
  }
}

TEST_P(Kernels, HotRows) {
  for (const int threads : {1, 3}) {
    ProblemSpec spec = {{{2, 37}, {500, 16}}, {0, 1, 0}};
    spec.batch_size = 2000;
    spec.threads = threads;
    check_all_ops(spec);
  }
}

// Each far row comes with the one that 32-bit arithmetic would take it for.
TEST_P(Kernels, MoreThan2To31Elements) {
  constexpr int64_t kFar = int64_t{1} << 26;  // times 64 is 2^32
  for (const DType dtype : kDTypes) {
    ProblemSpec spec = {
        {{kFar + 3, 64, {0, 2, kFar / 2, kFar / 2 + 2, kFar, kFar + 2}}}, {0}, dtype};
    spec.batch_size = 30;
    check_all_ops(spec);
  }
}

TEST_P(Kernels, MoreThan2To31Rows) {
  for (const int64_t far : {int64_t{1} << 31, int64_t{1} << 32}) {
    ProblemSpec spec = {{{far + 3, 1, {0, 2, far - 1, far, far + 2}}, {5, 4}}, {1, 0, 0}};
    spec.batch_size = 30;
    check_all_ops(spec);
  }
}

// Rows of ones after a step of a quarter of the spacing below 1.
std::vector<Values> after_small_step(const Backend& backend, DType dtype, double spacing) {
  constexpr int64_t kRows = 100;
  constexpr int32_t kDim = 77;
  Matrix weights(kRows, kDim, dtype);
  for (int64_t row = 0; row < kRows; ++row) weights.set_row(row, Values(kDim, 1));
  std::vector<float> gradient(kRows * kDim, 1);
  std::vector<int64_t> ids(kRows + 1);
  std::iota(ids.begin(), ids.end(), 0);

  Batch batch = {{{kRows, kDim, true, weights.array(), {}, {}, {}}}, {}, {}, {gradient.data()}};
  batch.segments = fixed_segments(batch.tables, {0}, kRows, Pooling::kSum, kDim);
  batch.ids = {{ids.data(), kRows}, {ids.data(), kRows + 1}};
  const double learning_rate = spacing / 4;
  const int64_t seed = 42;
  int64_t updates = 0;
  UpdateOptions options;
  options.rule = find_rule("exact_sgd").index;
  options.clock = {&learning_rate, &updates};
  options.seed = &seed;
  ThreadRuntime runtime(1);
  backend.update(batch, kNoClipping, options, runtime);

  std::vector<Values> rows(kRows);
  for (int64_t row = 0; row < kRows; ++row) rows[row] = weights.row(row);
  return rows;
}

TEST_P(Kernels, StochasticRoundingIsUnbiasedAndTheSameEverywhere) {
  const auto baseline = cpu::make_backend(*cpu::choose_isa("baseline").kernels);
  for (const auto& [dtype, spacing] :
       {std::pair(DType::kFloat16, 0x1p-11), std::pair(DType::kBFloat16, 0x1p-8)}) {
    const std::vector<Values> rows = after_small_step(backend(), dtype, spacing);
    EXPECT_EQ(rows, after_small_step(*baseline, dtype, spacing));

    std::map<double, int> counts;
    for (const Values& row : rows) {
      for (const double value : row) ++counts[value];
    }
    EXPECT_NEAR(counts[1 - spacing] / static_cast<double>(counts[1]), 1.0 / 3, 0.04);
    EXPECT_EQ(counts.size(), 2U);
  }
}

}  // namespace
}  // namespace tbe::test
