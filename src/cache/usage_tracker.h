// Admission, expiry and the cap of hashed tables, the same over any RowSlots and store.
//
// Each row ends with its Usage. An id that waits for admission has only a counter, which is a row
// of no columns in a second table. So counters are cached, stored, expired and capped as rows are.
#pragma once

#include <optional>

#include "cache/row_cap.h"
#include "cache/row_slots.h"

namespace tbe::cache {

// Of one table, or of a table's counters. 0 stands for no rule.
struct Retention {
  int64_t admit_after = 0;
  int64_t expire_after = 0;
  int64_t cap = 0;
  int32_t counters = kNoTable;  // the table that has them, under admission

  [[nodiscard]] bool forgets() const { return expire_after > 0 || cap > 0; }
};

// A lease whose update is to be counted, with a flag for each table that it trains.
using TrainingLease = std::pair<std::shared_ptr<Lease>, std::vector<uint8_t>>;

// One caller at a time. The slots are an argument, since they change when the tables move.
class TBE_EXPORT UsageTracker {
 public:
  // `tables` has no value for a table that is not hashed.
  UsageTracker(const std::vector<std::optional<Retention>>& tables, std::shared_ptr<Store> store);

  // Follows every acquire. Rows that are gone start anew, and ids that are not admitted get kNoRow.
  void admit(RowSlots& slots, Lease& lease);

  // Counts a step that has trained these current leases. The `frozen` tables forget nothing.
  void count_step(RowSlots& slots, const std::vector<TrainingLease>& leases,
                  const std::vector<int32_t>& frozen, const Gather& gather);

  // For a step that was set by hand. It must not be lower than that of any row.
  void skip_to(RowSlots& slots, int64_t step, const std::vector<int32_t>& frozen);

  // As those of RowSlots. A written row without a usage comes into being, with its counter's count.
  // Erasing a row erases its counter too.
  std::shared_ptr<Rows> read(RowSlots& slots, int32_t table, const std::vector<int64_t>& ids);
  void write(RowSlots& slots, int32_t table, const std::shared_ptr<Rows>& rows);
  void erase(RowSlots& slots, int32_t table, std::vector<int64_t> ids);

  [[nodiscard]] const Census& census(int32_t table) const { return tables_.at(table).census; }

  // For a store that has been opened or replaced. `saved` has an entry for each table.
  void resume(int64_t step, const std::vector<SavedCensus>& saved);

 private:
  struct HashedTable {
    bool is_hashed = false;
    Retention retention;
    Census census;
    Slots trained;  // in this step, if it has a cap
  };

  struct RowlessIds;

  [[nodiscard]] std::vector<RowlessIds> find_rowless(RowSlots& slots, const Lease& lease) const;
  void hold_back(RowSlots& slots, Lease& lease, const std::vector<RowlessIds>& rowless) const;
  void count(RowSlots& slots, const Lease& lease, const std::vector<uint8_t>& trains);
  void count_rows(Usage* usage, const Lease& lease, const Lease::Pieces& pieces);
  void count_counters(RowSlots& slots, const Lease& lease, const Lease::Pieces& pieces,
                      int32_t table);
  std::vector<int32_t> expire(const std::vector<int32_t>& frozen);
  void publish(RowSlots& slots, const std::vector<int32_t>& tables);

  std::vector<HashedTable> tables_;
  std::shared_ptr<Store> store_;
  int64_t step_ = 0;
};

// Reads a whole table, whose rows end with a usage.
TBE_EXPORT SavedCensus take_census(Store& store, int32_t table, size_t row_bytes, int64_t horizon);

}  // namespace tbe::cache
