#include "cpu/radix_sort.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "thread_runtime.h"

namespace tbe::test {
namespace {

constexpr int kPositionBits = 20;

// The parameter is the number of threads.
class RadixSort : public testing::TestWithParam<int> {
 protected:
  // Each entry has its position below its key, so a stable sort orders whole entries.
  static void expect_sorted(const std::vector<uint64_t>& keys, int key_bits) {
    std::vector<cpu::Entry> entries(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) entries[i] = keys[i] << kPositionBits | i;

    const cpu::RadixSort sort(static_cast<int64_t>(keys.size()), kPositionBits, key_bits);
    std::vector<cpu::Entry> result(keys.size());
    std::vector<cpu::Entry> spare(keys.size());
    ThreadRuntime runtime(GetParam());
    sort.run(result.data(), spare.data(), host::Team(runtime, GetParam()),
             [&](int64_t begin, int64_t end, cpu::Entry* target, auto count_key) {
               for (int64_t i = begin; i < end; ++i) {
                 target[i] = entries[i];
                 count_key(keys[i]);
               }
             });

    std::sort(entries.begin(), entries.end());
    EXPECT_EQ(result, entries) << keys.size() << " keys of " << key_bits << " bits";
  }
};

INSTANTIATE_TEST_SUITE_P(Threads, RadixSort, testing::Values(1, 2, 7));

TEST_P(RadixSort, None) { expect_sorted({}, 10); }

TEST_P(RadixSort, One) { expect_sorted({5}, 10); }

TEST_P(RadixSort, AllEqual) {
  expect_sorted(std::vector<uint64_t>(5000, 12345), 14);
  expect_sorted(std::vector<uint64_t>(5000, 0), 0);
}

TEST_P(RadixSort, AllDistinct) {
  std::vector<uint64_t> keys(1 << 13);
  std::iota(keys.rbegin(), keys.rend(), 0);
  expect_sorted(keys, 13);
}

TEST_P(RadixSort, EveryKeyWidth) {
  std::mt19937_64 random(0);
  for (int key_bits = 1; key_bits <= 64 - kPositionBits; ++key_bits) {
    for (const int size : {2, 16, 17, 100, 3000}) {
      std::vector<uint64_t> keys(size);
      for (uint64_t& key : keys) key = random() >> (64 - key_bits);
      expect_sorted(keys, key_bits);
    }
  }
}

}  // namespace
}  // namespace tbe::test
