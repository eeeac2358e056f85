// What a step asks of the CUDA runtime. No kernel runs, so the tables and ids need no memory.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "core/rules.h"
#include "cuda_backend.h"
#include "recorder.h"

namespace tbe::recorder {
namespace {

using testing::ElementsAre;

class CountingRuntime final : public Runtime {
 public:
  [[nodiscard]] int thread_count() const override { return 1; }
  void run_workers(int /*workers*/, const std::function<void(int)>& /*work*/) override { FAIL(); }
  [[nodiscard]] int device_index() const override { return 0; }
  [[nodiscard]] void* stream() const override { return nullptr; }
  void warn(const std::string& message) override { FAIL() << message; }

  std::shared_ptr<void> allocate_scratch(size_t bytes) override {
    allocations.push_back(bytes);
    return {std::aligned_alloc(128, round_up(bytes, 128)), std::free};
  }

  std::vector<size_t> allocations;
};

struct Shape {
  int tables;
  int64_t rows;
  int dim;
  int64_t batch_size;
  int64_t bag;
  DType dtype = DType::kFloat32;
  Pooling pooling = Pooling::kSum;
};

constexpr Shape kA = {8, 1'000'000, 128, 8192, 20};
constexpr Shape kB = {32, 1'000'000, 32, 8192, 20, DType::kFloat16};
constexpr Shape kC = {
    10, (1 << 24) / 10, 128, (1 << 20) / 10, 1, DType::kFloat32, Pooling::kSequence};
constexpr Shape kSmall = {8, 100'000, 32, 32, 5};

Batch batch_of(const Shape& shape) {
  Batch batch;
  std::vector<int32_t> feature_tables;
  for (int32_t index = 0; index < shape.tables; ++index) {
    Table& table = batch.tables.emplace_back();
    table.rows = shape.rows;
    table.dim = shape.dim;
    table.weights = {nullptr, shape.dim * size_of(shape.dtype), shape.dtype};
    feature_tables.push_back(index);
  }
  const int64_t bags = shape.tables * shape.batch_size;
  batch.ids = {{nullptr, bags * shape.bag}, {nullptr, bags + 1}, nullptr, shape.pooling};
  const int64_t stride =
      shape.dim * int64_t{shape.pooling == Pooling::kSequence ? 1 : shape.tables};
  batch.segments =
      fixed_segments(batch.tables, feature_tables, shape.batch_size, shape.pooling, stride);
  return batch;
}

int64_t count(const std::vector<Call>& calls, std::initializer_list<Kind> kinds) {
  return std::count_if(calls.begin(), calls.end(), [&](const Call& call) {
    return std::find(kinds.begin(), kinds.end(), call.kind) != kinds.end();
  });
}

int64_t operations(const std::vector<Call>& calls) {
  return count(calls, {Kind::kKernel, Kind::kMemset, Kind::kCopy});
}

// What goes on the caller's stream, in order.
std::vector<Kind> on_main_stream(const std::vector<Call>& calls) {
  std::vector<Kind> kinds;
  for (const Call& call : calls) {
    if (call.stream == nullptr) kinds.push_back(call.kind);
  }
  return kinds;
}

class Step : public testing::Test {
 protected:
  Step() {
    set_capturing(false);
    take_calls();
  }

  std::vector<Call> forward(const Shape& shape, BoundsMode mode = BoundsMode::kRaise) {
    batch_ = batch_of(shape);
    grouping_ = cuda::backend().lookup_and_group(batch_, {}, {mode}, {}, runtime_);
    batch_.grouping = grouping_.get();
    return take_calls();
  }

  std::vector<Call> backward() {
    UpdateOptions options;
    options.rule = find_rule("exact_sgd").index;
    options.skips_bad_batch = true;
    cuda::backend().update(batch_, kNoClipping, options, runtime_);
    grouping_.reset();
    return take_calls();
  }

  std::vector<Call> step(const Shape& shape) {
    std::vector<Call> calls = forward(shape);
    for (const Call& call : backward()) calls.push_back(call);
    return calls;
  }

  CountingRuntime runtime_;
  Batch batch_;
  std::unique_ptr<Grouping> grouping_;
};

// Six are our kernels. CUB's sort takes four, and two more for each 8 bits of the rows' count.
TEST_F(Step, PutsFewOperationsOnTheStreams) {
  EXPECT_EQ(operations(step(kA)), 16);
  EXPECT_EQ(operations(step(kB)), 18);
  EXPECT_EQ(operations(step(kC)), 16);
  EXPECT_EQ(operations(step(kSmall)), 7);
}

TEST_F(Step, AddsALaunchOnlyForEachFurther200Tables) {
  EXPECT_EQ(operations(step({200, 100, 32, 4, 1})), 7);
  EXPECT_EQ(operations(step({1000, 100, 32, 4, 1})), 11);
}

TEST_F(Step, AllocatesOnceInEachDirectionAndNeverWaits) {
  EXPECT_EQ(count(step(kA), {Kind::kHostWait, Kind::kCopy}), 0);
  ASSERT_EQ(runtime_.allocations.size(), 2U);
  const int64_t ids = batch_.ids.indices.size;
  EXPECT_LE(runtime_.allocations[0], 17 * ids);
  EXPECT_LE(runtime_.allocations[1], (kA.dim / 8 + 1) * ids);
}

TEST_F(Step, WaitsOnceUnderFatal) {
  EXPECT_EQ(count(forward(kA, BoundsMode::kFatal), {Kind::kHostWait}), 1);
  EXPECT_EQ(count(backward(), {Kind::kHostWait}), 0);
}

TEST_F(Step, SortsOnAnotherStreamThatOnlyBackwardWaitsFor) {
  constexpr Kind kKernel = Kind::kKernel;
  EXPECT_THAT(on_main_stream(forward(kA)),
              ElementsAre(kKernel, kKernel, kKernel, Kind::kEventRecord, kKernel));
  EXPECT_THAT(on_main_stream(backward()), ElementsAre(Kind::kEventWait, kKernel, kKernel));
}

TEST_F(Step, JoinsInForwardWhenItIsCaptured) {
  set_capturing(true);
  EXPECT_EQ(on_main_stream(forward(kA)).back(), Kind::kEventWait);
  EXPECT_THAT(on_main_stream(backward()), ElementsAre(Kind::kKernel, Kind::kKernel));
}

TEST_F(Step, SortsAgainIfOnlyBackwardIsCaptured) {
  forward(kA);
  set_capturing(true);
  const std::vector<Call> calls = backward();
  EXPECT_EQ(operations(calls), 15);
  EXPECT_EQ(count(calls, {Kind::kEventWait}), 0);
}

TEST_F(Step, JoinsTheSortOfAForwardThatIsDropped) {
  forward(kA);
  grouping_.reset();
  EXPECT_THAT(on_main_stream(take_calls()), ElementsAre(Kind::kEventWait));
}

TEST_F(Step, ReusesForwardsOffsetsForTheGradientOfSampleWeights) {
  forward(kA);
  cuda::backend().sample_weight_gradient(batch_, kNoClipping, {}, nullptr, nullptr, runtime_);
  EXPECT_THAT(on_main_stream(take_calls()), ElementsAre(Kind::kKernel));
  EXPECT_EQ(runtime_.allocations.size(), 1U);
}

TEST_F(Step, SortsNothingInALookupWithoutBackward) {
  for (const auto& [mode, launches] :
       {std::pair{BoundsMode::kRaise, 4}, {BoundsMode::kIgnore, 3}}) {
    cuda::backend().lookup(batch_of(kA), {}, {mode}, runtime_);
    EXPECT_EQ(on_main_stream(take_calls()), std::vector<Kind>(launches, Kind::kKernel));
  }
}

class CachedStep : public Step {
 protected:
  // A lookup, a prefetch of the next batch, and an update. A fifth of the rows are cached.
  std::vector<Call> cached_step(const Shape& shape) {
    batch_ = batch_of(shape);
    DeviceCache cache = {std::vector<CachedTable>(shape.tables), shape.tables * shape.rows, {}};
    cache.slots.sets = cache.rows / 5 / kWays;
    cache.slots.overflow = batch_.ids.indices.size;
    std::vector<int64_t> slots(1);
    const DeviceCacheCalls& calls = *cuda::backend().device_cache();
    calls.acquire(cache, batch_, {BoundsMode::kRaise}, {slots.data(), nullptr, true}, runtime_);
    cuda::backend().lookup(batch_, {}, {}, runtime_);
    prefetch_ = calls.prefetch(cache, batch_, runtime_);
    return backward();
  }

  std::unique_ptr<StartedWork> prefetch_;
};

// The sorts take more passes for more rows, so both shapes have equally many rows and ids.
TEST_F(CachedStep, NeverWaitsAndPutsNoMoreOnTheStreamsForMoreTables) {
  const std::vector<Call> calls = cached_step(kA);
  EXPECT_EQ(count(calls, {Kind::kHostWait, Kind::kCopy}), 0);
  EXPECT_EQ(operations(calls), 56);
  EXPECT_EQ(operations(cached_step({128, kA.rows / 16, 128, kA.batch_size / 16, 20})), 56);
}

TEST_F(CachedStep, WaitsForAPrefetchOnlyWhenItIsDropped) {
  const std::vector<Kind> kinds = on_main_stream(cached_step(kA));
  EXPECT_EQ(std::count(kinds.begin(), kinds.end(), Kind::kEventWait), 0);
  prefetch_.reset();
  EXPECT_THAT(on_main_stream(take_calls()), ElementsAre(Kind::kEventWait));
}

TEST_F(CachedStep, JoinsItsPrefetchWithinACapture) {
  set_capturing(true);
  const std::vector<Call> calls = cached_step(kA);
  const std::vector<Kind> kinds = on_main_stream(calls);
  EXPECT_EQ(count(calls, {Kind::kHostWait, Kind::kCopy}), 0);
  EXPECT_EQ(std::count(kinds.begin(), kinds.end(), Kind::kEventWait), 1);
}

}  // namespace
}  // namespace tbe::recorder
