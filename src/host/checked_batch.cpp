#include "host/checked_batch.h"

#include "core/errors.h"

namespace tbe::host {
namespace {

// Below this many ids and bags, waking other threads costs more than it saves.
constexpr int64_t kMinParallelItems = 1024;

bool offsets_are_valid(const Ids& ids) {
  return ids.offsets.visit([&](const auto* offsets) {
    // A negative offset or a decrease sets the sign bit. Written so that it vectorises.
    uint64_t signs = 0;
    for (int64_t bag = 0, bags = ids.bags(); bag < bags; ++bag) {
      const auto end = static_cast<uint64_t>(offsets[bag + 1]);
      signs |= end | (end - static_cast<uint64_t>(offsets[bag]));
    }
    return (signs >> 63) == 0 && offsets[0] == 0 && offsets[ids.bags()] == ids.indices.size;
  });
}

}  // namespace

CheckedBatch::CheckedBatch(const Batch& batch, Scratch& scratch)
    : BatchView{batch.ids,
                batch.output,
                static_cast<const int64_t*>(batch.ids.offsets.data),
                batch.tables.data(),
                batch.segments.data(),
                static_cast<int64_t>(batch.segments.size())},
      has_bad_offsets(!offsets_are_valid(batch.ids)) {
  if (ids.offsets.is_64_bit && !has_bad_offsets) return;
  const Ids given = ids;
  auto* repaired = scratch.get<int64_t>(given.offsets.size);
  int64_t highest = 0;
  for (int64_t position = 0; position < given.offsets.size; ++position) {
    highest = greater(highest, given.clamp_offset(given.offsets[position]));
    repaired[position] = highest;
  }
  offsets = repaired;
}

Faults CheckedBatch::find_faults(BoundsMode mode) const {
  Faults faults;
  for (int64_t number = 0; mode != BoundsMode::kIgnore && number < checked_values(ids); ++number) {
    Fault fault = {};
    if (!find_fault(*this, number, fault)) continue;
    if (mode != BoundsMode::kWarn) refuse(describe(fault));
    if (faults.count++ == 0) faults.first = fault;
  }
  return faults;
}

Team CheckedBatch::team(Runtime& runtime) const {
  const int64_t worth = 2 * (ids.indices.size + ids.bags()) / kMinParallelItems;
  if (worth < 2) return {};
  return {runtime, static_cast<int>(lesser<int64_t>(runtime.thread_count(), worth))};
}

}  // namespace tbe::host
