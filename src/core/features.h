// Joins the ids of separate features into one batch, whose bags are then summed.
//
// A feature's padding id becomes the batch's. A mean is a sum in which each id has the weight
// 1 / (the ids of its bag that are not padding). Bad input stays bad, for the lookup to report.
#pragma once

#include "core/batch.h"

namespace tbe {

// A feature's own ids, and its share of the batch. All arrays lie in the back end's memory.
struct FeatureIds {
  IntArray ids;
  IntArray own_offsets;  // empty if all bags are equally long
  int64_t bags;
  int64_t length;  // of each bag, if it has no offsets
  int64_t padding;
  bool has_padding;
  bool is_mean;

  int64_t first_id;  // in the batch
  int64_t* indices;
  int64_t* offsets;
  float* weights;  // null unless some feature of the batch is a mean

  [[nodiscard]] TBE_INLINE int64_t index_of(int64_t id) const {
    if (has_padding && id == padding) return kPaddingIndex;
    return id == kPaddingIndex ? kMinusOneKey : id;
  }

  // Where a bag starts among the feature's ids. It takes 0 to `bags`.
  [[nodiscard]] TBE_INLINE int64_t start_of(int64_t bag) const {
    return own_offsets.size > 0 ? own_offsets[bag] : bag * length;
  }

  // Offsets that do not span exactly the feature's ids would hand some to another feature.
  [[nodiscard]] TBE_INLINE int64_t offset_of(int64_t bag) const {
    if (own_offsets.size == 0) return first_id + bag * length;
    const int64_t start = start_of(bag);
    const bool is_inside = 0 <= start && start <= (bag == 0 ? 0 : ids.size);
    const bool ends_well = bag + 1 < bags || start_of(bags) == ids.size;
    return is_inside && ends_well ? first_id + start : -1;
  }

  // Sets the weights of the bag's ids, from `low` on. Returns where the bag ends.
  [[nodiscard]] TBE_INLINE int64_t weigh_bag(int64_t bag, int64_t low = 0) const {
    const int64_t begin = greater(start_of(bag), low);
    const int64_t end = lesser(start_of(bag + 1), ids.size);
    int64_t count = 0;
    for (int64_t i = begin; i < end; ++i) count += indices[i] == kPaddingIndex ? 0 : 1;
    for (int64_t i = begin; i < end; ++i) weights[i] = mean_scale(count);
    return greater(end, low);
  }
};

}  // namespace tbe
