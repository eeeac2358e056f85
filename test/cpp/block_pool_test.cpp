#include <gtest/gtest.h>

#include <algorithm>
#include <memory>

#include "host/pages.h"
#include "thread_runtime.h"

namespace tbe::test {
namespace {

constexpr size_t kBytes = host::kHugePageBytes;

using Block = std::unique_ptr<char, void (*)(void*)>;

Block acquire(size_t bytes) {
  return {static_cast<char*>(host::acquire_block(bytes)), host::release_block};
}

TEST(BlockPool, LargeBlocksStartOnAHugePage) {
  EXPECT_EQ(reinterpret_cast<uintptr_t>(acquire(kBytes + 1).get()) % host::kHugePageBytes, 0U);
}

TEST(BlockPool, ReusesAReleasedBlockForAboutTheSameSize) {
  const void* released = acquire(8 * kBytes).get();
  EXPECT_EQ(acquire(8 * kBytes + 100).get(), released);
  EXPECT_EQ(acquire(7 * kBytes).get(), released);
}

TEST(BlockPool, DoesNotReuseItForAVeryDifferentSize) {
  const void* released = acquire(8 * kBytes).get();
  EXPECT_NE(acquire(kBytes).get(), released);
  EXPECT_NE(acquire(20 * kBytes).get(), released);
}

TEST(BlockPool, NeverLendsABlockTwice) {
  constexpr int kThreads = 15;  // more than it keeps blocks
  ThreadRuntime(kThreads).run_workers(kThreads, [](int worker) {
    for (int round = 0; round < 20; ++round) {
      const Block block = acquire(kBytes);
      std::fill_n(block.get(), kBytes, worker);
      std::this_thread::yield();
      ASSERT_EQ(std::count(block.get(), block.get() + kBytes, worker), int64_t{kBytes});
    }
  });
}

}  // namespace
}  // namespace tbe::test
