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
        index.assign(id, known->second = value);
      } else {
        index.erase(id);
        expected.erase(known);
        ASSERT_EQ(index.find(id), IdIndex::kNone);
        id = static_cast<int64_t>(random());
      }
    }
  }
}

}  // namespace
}  // namespace tbe::host
