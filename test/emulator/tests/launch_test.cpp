#include <array>
#include <cstdlib>
#include <set>
#include <thread>
#include <vector>

#include "fixture.h"

namespace tbe::emulator {
namespace {

using testing::Each;
using testing::HasSubstr;

using Launches = EmulatorTest;
using Runtime = EmulatorTest;

void do_nothing() {}

// The threads of two blocks of two warps, in the order in which they ran.
std::vector<unsigned> order_of_threads() {
  std::vector<unsigned> order;
  launch({2, 64}, [&] { order.push_back(blockIdx.x * blockDim.x + threadIdx.x); });
  return order;
}

TEST_F(Launches, RunEveryThreadOnce) {
  std::array<int, size_t{2} * 3 * 4 * 5 * 6 * 7> visits{};
  launch({{2, 3, 4}, {5, 6, 7}}, [&] {
    const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    __syncthreads();
    const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    ++visits.at(block * blockDim.x * blockDim.y * blockDim.z + thread);
  });
  EXPECT_THAT(visits, Each(1));
}

__global__ void __launch_bounds__(4) scale(float* values, const __grid_constant__ float factor) {
  values[threadIdx.x] *= factor;
}

TEST_F(Launches, ConvertTheirArguments) {
  std::array<float, 4> values{1, 1, 1, 1};
  cudaLaunchConfig_t config{};
  config.blockDim = 4;
  EXPECT_EQ(cudaLaunchKernelEx(&config, scale, values.data(), short{3}), cudaSuccess);
  EXPECT_THAT(values, Each(3.0F));
}

TEST_F(Launches, RepeatTheirOrderOnlyWithTheSeed) {
  set_seed(7);
  const auto first = order_of_threads();
  EXPECT_NE(order_of_threads(), first);
  set_seed(7);
  EXPECT_EQ(order_of_threads(), first);
}

TEST_F(Launches, LetAnyThreadGoFirst) {
  std::set<unsigned> firsts;
  for (int i = 0; i < 3000; ++i) firsts.insert(order_of_threads().front());
  EXPECT_EQ(firsts.size(), 128U);
}

TEST_F(Launches, FailOnABadGrid) {
  EXPECT_THAT(fault_of({0, 1}, do_nothing), HasSubstr("grid (0, 1, 1) is empty"));
  EXPECT_THAT(fault_of({1U << 31, 1}, do_nothing), HasSubstr("grid (2147483648, 1, 1) exceeds"));
  EXPECT_THAT(fault_of({{1, 65536}, 1}, do_nothing), HasSubstr("grid (1, 65536, 1) exceeds"));
  EXPECT_THAT(fault_of({{1, 1, 65536}, 1}, do_nothing), HasSubstr("grid (1, 1, 65536) exceeds"));
}

TEST_F(Launches, FailOnABadBlock) {
  EXPECT_THAT(fault_of({1, 0}, do_nothing), HasSubstr("block (0, 1, 1) is empty"));
  EXPECT_THAT(fault_of({1, 1025}, do_nothing), HasSubstr("block (1025, 1, 1) exceeds"));
  EXPECT_THAT(fault_of({1, {1, 1, 65}}, do_nothing), HasSubstr("block (1, 1, 65) exceeds"));
  EXPECT_THAT(fault_of({1, {33, 32}}, do_nothing), HasSubstr("1056 threads per block"));
}

TEST_F(Launches, FailOnTooMuchSharedMemory) {
  EXPECT_EQ(fault_of({1, 1, 49152}, do_nothing), "no fault");
  EXPECT_THAT(fault_of({1, 1, 49153}, do_nothing), HasSubstr("49153 bytes of shared memory"));
}

TEST_F(Launches, FailOnTooLargeParameters) {
  EXPECT_EQ(fault_of({1, 1}, [bytes = std::array<char, 32764>{}] { return bytes[0]; }), "no fault");
  EXPECT_THAT(fault_of({1, 1}, [bytes = std::array<char, 32765>{}] { return bytes[0]; }),
              HasSubstr("32765 bytes of parameters"));
}

TEST_F(Launches, ShowAnObserverTheirParametersAsCudaLaysThemOut) {
  static std::string seen;
  observe_launches(
      [](const Launch* launch) { seen.assign(launch->parameters, launch->parameter_bytes); });
  void (*const kernel)(char, short) = [](char, short) {};
  const cudaLaunchConfig_t config{};
  cudaLaunchKernelEx(&config, kernel, 'a', short{0x6362});
  observe_launches(nullptr);
  EXPECT_EQ(seen, std::string("a\0bc", 4));
}

int count_threads_past_a_barrier() {
  int count = 0;
  launch({2, 64}, [&] {
    __syncthreads();
    atomicAdd(&count, 1);
  });
  return count;
}

TEST_F(Launches, WorkAfterAFault) {
  const auto kernel = [] {
    __syncthreads();
    __syncwarp(thread() == 50 ? 0 : kAllLanes);
  };
  EXPECT_THAT(fault_of({2, 64}, kernel), HasSubstr("leaves out its own lane"));
  EXPECT_EQ(count_threads_past_a_barrier(), 128);
}

TEST_F(Launches, MayComeFromSeveralHostThreads) {
  std::array<int, 4> counts{};
  std::vector<std::thread> hosts;
  hosts.reserve(counts.size());
  for (int& count : counts) {
    hosts.emplace_back([&count] {
      for (int i = 0; i < 100; ++i) count += count_threads_past_a_barrier();
    });
  }
  for (std::thread& host : hosts) host.join();
  EXPECT_THAT(counts, Each(100 * 128));
}

// The environment is read once, so each case needs a process that has not yet used the emulator.
TEST(EnvironmentDeathTest, SetsTheSeed) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto exit_with_verdict = [] {
    setenv("TBE_EMULATOR_SEED", "7", 1);
    const auto order = order_of_threads();
    set_seed(7);
    std::exit(order == order_of_threads() ? 0 : 1);
  };
  EXPECT_EXIT(exit_with_verdict(), testing::ExitedWithCode(0), "");
}

TEST(EnvironmentDeathTest, RejectsWhatIsNotANumber) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto launch_with_bad_seed = []() noexcept {  // NOLINT(bugprone-exception-escape)
    setenv("TBE_EMULATOR_SEED", "7up", 1);
    launch({1, 1}, do_nothing);
  };
  EXPECT_DEATH(launch_with_bad_seed(), "TBE_EMULATOR_SEED must be a non-negative integer");
}

TEST_F(Runtime, HasOneDeviceAndRemembersTheLastError) {
  int device = -1;
  EXPECT_EQ(cudaGetDevice(&device), cudaSuccess);
  EXPECT_EQ(cudaSetDevice(device), cudaSuccess);
  EXPECT_EQ(cudaSetDevice(1), cudaErrorInvalidDevice);
  EXPECT_STREQ(cudaGetErrorString(cudaGetLastError()), "invalid device ordinal");
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

TEST_F(Runtime, SetsAndCopiesMemory) {
  int source = 0;
  int copy = 0;
  EXPECT_EQ(cudaMemsetAsync(&source, 0x12, sizeof(int)), cudaSuccess);
  EXPECT_EQ(cudaMemcpyAsync(&copy, &source, sizeof(int), cudaMemcpyDeviceToHost), cudaSuccess);
  EXPECT_EQ(copy, 0x12121212);
}

TEST_F(Runtime, MapsOnlyPinnedMemory) {
  float* pinned = nullptr;
  float* mapped = nullptr;
  ASSERT_EQ(cudaHostAlloc(&pinned, 4 * sizeof(float), cudaHostAllocMapped), cudaSuccess);
  EXPECT_THAT(pinned[3], testing::IsNan());
  EXPECT_EQ(cudaHostGetDevicePointer(&mapped, pinned + 3, 0), cudaSuccess);
  EXPECT_EQ(mapped, pinned + 3);
  EXPECT_EQ(cudaHostGetDevicePointer(&mapped, pinned + 4, 0), cudaErrorInvalidValue);
  EXPECT_EQ(cudaFreeHost(pinned + 1), cudaErrorInvalidValue);
  EXPECT_EQ(cudaFreeHost(pinned), cudaSuccess);
}

}  // namespace
}  // namespace tbe::emulator
