// Finding and describing bad indices and offsets.
#pragma once

#include <string>

#include "core/batch_view.h"

namespace tbe {

// kRaise is kFatal, except that a GPU is not waited for: there, the error comes from a later call.
enum class BoundsMode : uint8_t { kFatal, kRaise, kWarn, kIgnore };

// From a value of BoundsCheckMode. Repairs cost nothing, so its NONE is kIgnore too.
TBE_EXPORT BoundsMode bounds_mode(int64_t mode);

// One bad value. `low` and `high` bound the valid ones, inclusive for offsets only.
struct Fault {
  bool is_offset;
  int32_t feature;  // -1 in a batch without bags
  int32_t table;
  int64_t position;
  int64_t value;
  int64_t low;
  int64_t high;
};

struct Faults {
  int64_t count = 0;
  Fault first = {};
};

// The values to check are numbered: first the offsets, then the indices.
TBE_INLINE int64_t checked_values(const Ids& ids) { return ids.offsets.size + ids.indices.size; }

// What the offset at `position` must keep to, given the repaired offset before it.
struct OffsetRange {
  int64_t low;
  int64_t high;

  TBE_INLINE OffsetRange(const Ids& ids, int64_t position, int64_t previous)
      : low(position == ids.bags() ? ids.indices.size : previous),
        high(position == 0 ? 0 : ids.indices.size) {}

  [[nodiscard]] TBE_INLINE bool contains(int64_t offset) const {
    return low <= offset && offset <= high;
  }
};

// Fills `fault` and returns true if the value with that number is bad.
TBE_INLINE bool find_fault(const BatchView& batch, int64_t number, Fault& fault) {
  const Ids& ids = batch.ids;
  if (number >= ids.offsets.size) {
    const int64_t position = number - ids.offsets.size;
    if (!batch.is_in_a_bag(position)) return false;
    const Segment& segment = batch.segment_of_id(position);
    const Table& table = batch.tables[segment.table];
    fault = {false, segment.feature, segment.table, position, ids.indices[position], 0, table.rows};
    return table.is_bad(fault.value);
  }

  const OffsetRange valid(ids, number, number == 0 ? 0 : batch.offsets[number - 1]);
  fault = {true, -1, -1, number, ids.offsets[number], valid.low, valid.high};
  if (valid.contains(fault.value)) return false;
  if (batch.segment_count > 0) {
    const Segment& segment =
        batch.segments[last_not_above(batch.segment_count, number, [&](int64_t index) TBE_LAMBDA {
          return batch.segments[index].first_bag;
        })];
    fault.feature = segment.feature;
    fault.table = segment.table;
  }
  return true;
}

TBE_EXPORT std::string describe(const Fault& fault);

// The text of the one warning that BoundsMode::kWarn gives.
TBE_EXPORT std::string warning_about(const Fault& fault);

}  // namespace tbe
