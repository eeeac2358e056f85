#include "cpu/repair.h"

#include <algorithm>

#include "host/checked_batch.h"

namespace tbe::cpu {
namespace {

// Calls body(table, bag, position, index) for each id that is in a bag, in order.
template <class Body>
void for_each_id(const BatchView& batch, Body&& body) {
  batch.ids.indices.visit([&](const auto* indices) {
    for (int64_t number = 0; number < batch.segment_count; ++number) {
      const Segment segment = batch.segments[number];
      const Table table = batch.tables[segment.table];
      for (int64_t bag = segment.first_bag; bag < segment.end_bag; ++bag) {
        for (int64_t i = batch.offsets[bag], end = batch.offsets[bag + 1]; i < end; ++i) {
          body(table, bag, i, int64_t{indices[i]});
        }
      }
    }
  });
}

// Calls body(position) for each id that is in no bag.
template <class Body>
void for_each_stray(const BatchView& batch, Body&& body) {
  for (int64_t i = 0; i < batch.offsets[0]; ++i) body(i);
  for (int64_t i = batch.offsets[batch.ids.bags()]; i < batch.ids.indices.size; ++i) body(i);
}

}  // namespace

Faults repair(const Batch& batch, bool reports_faults, const RepairedIds& result) {
  host::Scratch scratch;
  const host::CheckedBatch checked(batch, scratch);
  std::copy_n(checked.offsets, batch.ids.offsets.size, result.offsets);
  bool has_faults = checked.has_bad_offsets;
  for_each_id(checked, [&](const Table& table, int64_t /*bag*/, int64_t position, int64_t index) {
    result.indices[position] = table.row_of(index);
    has_faults |= table.is_bad(index);
  });
  for_each_stray(checked, [&](int64_t position) { result.indices[position] = kPaddingIndex; });
  return has_faults && reports_faults ? checked.find_faults(BoundsMode::kWarn) : Faults{};
}

}  // namespace tbe::cpu
