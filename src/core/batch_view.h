#pragma once

#include "core/batch.h"

namespace tbe {

// A batch whose offsets have been repaired, as plain pointers into the back end's memory.
struct BatchView {
  Ids ids;
  Output output;
  const int64_t* offsets;  // ascending, within [0, ids.indices.size]
  const Table* tables;
  const Segment* segments;
  int64_t segment_count;

  [[nodiscard]] TBE_INLINE bool is_in_a_bag(int64_t position) const {
    return offsets[0] <= position && position < offsets[ids.bags()];
  }

  // The next two take the position of an id that is in a bag.
  [[nodiscard]] TBE_INLINE const Segment& segment_of_id(int64_t position) const {
    return segments[last_not_above(
        static_cast<uint32_t>(segment_count), position,
        [&](uint32_t segment) TBE_LAMBDA { return offsets[segments[segment].first_bag]; })];
  }

  [[nodiscard]] TBE_INLINE int64_t bag_of_id(const Segment& segment, int64_t position) const {
    return segment.first_bag +
           last_not_above(segment.bags(), position,
                          [&](int64_t bag) TBE_LAMBDA { return offsets[segment.first_bag + bag]; });
  }

  // Where the output that the id at `position` went into lies, and its share without the sample
  // weight.
  struct Destination {
    int64_t element;
    float scale;
  };

  [[nodiscard]] TBE_INLINE Destination destination_of_id(const Segment& segment,
                                                         int64_t position) const {
    if (ids.pooling == Pooling::kSequence) return {segment.output_of_id(position), 1.0F};
    const int64_t bag = bag_of_id(segment, position);
    return {segment.output_of_bag(bag), ids.bag_scale(offsets[bag + 1] - offsets[bag])};
  }
};

}  // namespace tbe
