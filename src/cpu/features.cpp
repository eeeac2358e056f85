#include "cpu/features.h"

#include <algorithm>

#include "host/team.h"

namespace tbe::cpu {
namespace {

constexpr int64_t kItemsPerThread = 1 << 15;  // for fewer, a thread costs more than it saves

void pack(const FeatureIds feature) {
  feature.ids.visit([&](const auto* ids) {
    // Most features have no padding, and a plain copy is vectorised.
    if (!feature.has_padding) {
      int64_t all_bits = 0;
      for (int64_t i = 0; i < feature.ids.size; ++i) {
        feature.indices[i] = ids[i];
        all_bits |= ids[i];
      }
      if (all_bits >= 0) return;  // no id is -1
    }
    for (int64_t i = 0; i < feature.ids.size; ++i) feature.indices[i] = feature.index_of(ids[i]);
  });
  for (int64_t bag = 0; bag < feature.bags; ++bag) feature.offsets[bag] = feature.offset_of(bag);
  if (feature.weights == nullptr) return;
  std::fill_n(feature.weights, feature.ids.size, 1.0F);
  if (!feature.is_mean) return;
  for (int64_t bag = 0, done = 0; bag < feature.bags; ++bag) done = feature.weigh_bag(bag, done);
}

}  // namespace

void pack_features(const std::vector<FeatureIds>& features, Runtime& runtime) {
  int64_t items = 0;
  for (const FeatureIds& feature : features) items += feature.ids.size + feature.bags;
  const auto threads = std::clamp<int64_t>(items / kItemsPerThread, 1, runtime.thread_count());
  host::Team(runtime, static_cast<int>(threads))
      .for_each(static_cast<int64_t>(features.size()),
                [&](int64_t index, int /*worker*/) { pack(features[index]); });
}

}  // namespace tbe::cpu
