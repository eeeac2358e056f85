#include "cpu/rows.h"

#include "cpu/decay_factors.h"
#include "host/team.h"

namespace tbe::cpu {

void apply_decay(const PendingDecay& pending, Runtime& runtime) {
  const DecayFactors decay(pending.options, pending.clock);
  if (!decay.active()) return;
  const host::Team team(runtime, runtime.thread_count());
  team.for_each_share(pending.table.rows, [&](int /*share*/, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      int64_t& prev_iter = *pending.table.prev_iter.row<int64_t>(row);
      if (decay.missed_steps(prev_iter) == 0) continue;
      pending.scale(row, decay.factor(prev_iter), 0, 1);
      prev_iter = *pending.clock.updates;
    }
  });
}

void copy_slots(const SlotCopy& copy) {
  for (size_t i = 0; i < copy.slots.size(); ++i) {
    char* row = copy.rows + i * copy.row_bytes;
    copy.direction == SlotCopy::Direction::kIntoSlots ? copy.columns.unpack(row, copy.slots[i])
                                                      : copy.columns.pack(copy.slots[i], row);
  }
}

}  // namespace tbe::cpu
