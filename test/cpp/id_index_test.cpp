#include "host/id_index.h"

#include <gtest/gtest.h>

#include <map>
#include <random>

namespace tbe::host {
namespace {

// Few distinct ids keep the index small and full, so that buckets spill and wrap around.
TEST(IdIndex, AgreesWithAMapThroughInsertsAndErasures) {
  for (const int distinct : {12, 24, 5000}) {
    std::mt19937_64 random(distinct);
    std::vector<int64_t> ids = {0, std::numeric_limits<int64_t>::max() - 1};
    IdIndex index;
    std::map<int64_t, int32_t> expected;
    while (static_cast<int>(ids.size()) < distinct) ids.push_back(static_cast<int64_t>(random()));
    for (int32_t round = 0; round < 100'000; ++round) {
      int64_t& id = ids[random() % ids.size()];
      const auto known = expected.find(id);
      ASSERT_EQ(index.find(id), known == expected.end() ? IdIndex::kNone : known->second);
      const int32_t value = round % 2 == 0 ? round : -2 - round;
      if (known == expected.end()) {
        index.insert(id, expected[id] = value);
      } else if (random() % 2 == 0) {
        index.erase(id);
        expected.erase(known);
        ASSERT_EQ(index.find(id), IdIndex::kNone);
        id = static_cast<int64_t>(random());
      }
    }
  }
}

// A probe compares the halves of an id apart, and the values lie right behind the ids.
TEST(IdIndex, TellsApartIdsThatShareAHalf) {
  const auto id_of = [](int64_t high, int64_t low) { return high << 32 | low; };
  IdIndex index;
  for (int32_t i = 0; i < 5; ++i) index.insert(id_of(i, i + 1), i);
  for (int32_t high = 0; high < 7; ++high) {
    for (int32_t low = 0; low < 7; ++low) {
      EXPECT_EQ(index.find(id_of(high, low)), low == high + 1 && high < 5 ? high : IdIndex::kNone);
    }
  }
}

// With 2^12 buckets for 2^12 random ids, more than 9 in one has a chance of 1 in 2,000.
TEST(IdIndex, SpreadsRegularIdsAsItDoesRandomOnes) {
  std::vector<uint64_t> factors = {832'040, (uint64_t{1} << 32) + 1, 0x9e3779b97f4a7c15};
  for (int shift = 0; shift <= 52; ++shift) factors.push_back(uint64_t{1} << shift);
  for (const uint64_t factor : factors) {
    std::vector<int> buckets(1 << 12);
    for (uint64_t i = 0; i < buckets.size(); ++i) {
      ASSERT_LE(++buckets[IdIndex::hash(static_cast<int64_t>(i * factor)) >> 52], 9) << factor;
    }
  }
}

}  // namespace
}  // namespace tbe::host
