#pragma once

#include "store/rows.h"

namespace tbe::store {

using Slots = std::vector<int32_t>;

// The memory that the kernels see. It is used by the cache's caller, never in the background.
class TBE_EXPORT SlotMemory {
 public:
  virtual ~SlotMemory() = default;

  // Row i is that of slots[i]. `rows` comes zeroed.
  virtual void save(const Slots& slots, Rows& rows) = 0;
  virtual void load(const Slots& slots, const Rows& rows) = 0;
};

class TBE_EXPORT HostSlotMemory final : public SlotMemory {
 public:
  // `ids`, if not null, gets the id of each slot.
  HostSlotMemory(Columns columns, int64_t* ids) : columns_(std::move(columns)), ids_(ids) {}

  void save(const Slots& slots, Rows& rows) override;
  void load(const Slots& slots, const Rows& rows) override;

 private:
  Columns columns_;
  int64_t* ids_;
};

struct PoolSpec {
  int64_t capacity;  // rows that are kept
  int64_t limit;     // slots that there are; those beyond the capacity serve pinned rows only
  size_t row_bytes;
  std::shared_ptr<SlotMemory> memory;
};

// The slots for rows of one size: which row is in each, and which to evict next.
//
// Eviction is by a clock. A use adds one to a slot's count, up to `max_uses`, and the hand takes
// one off; so 1 approximates LRU, and more approximates LFU.
class TBE_EXPORT SlotPool {
 public:
  static constexpr uint8_t kMaxUses = 15;

  SlotPool(PoolSpec spec, uint8_t max_uses);

  [[nodiscard]] const PoolSpec& spec() const { return spec_; }
  [[nodiscard]] int64_t rows() const { return static_cast<int64_t>(ids_.size() - free_.size()); }
  [[nodiscard]] int32_t table_in(int32_t slot) const { return tables_[slot]; }
  [[nodiscard]] int64_t id_in(int32_t slot) const { return ids_[slot]; }
  [[nodiscard]] bool is_dirty(int64_t slot) const { return (marks_[slot] & kDirty) != 0; }
  [[nodiscard]] bool is_loading(int64_t slot) const { return (marks_[slot] & kLoading) != 0; }

  // The slot is loading until load() fills it.
  int32_t take(int32_t table, int64_t id);
  void load(const Slots& slots, const Rows& rows);
  void release(int32_t slot);
  void release_all();

  // Several threads may call this at once. Negative slots are skipped.
  void use(const int64_t* slots, int64_t count, bool writes);

  [[nodiscard]] Slots dirty_slots() const;
  [[nodiscard]] std::shared_ptr<Rows> save(const Slots& slots) const;
  void mark_clean(const Slots& slots);

  // Pins are worked out anew whenever rows must go, so a step without misses pays nothing for them.
  void unpin_all();
  void pin(const int64_t* slots, int64_t count);
  [[nodiscard]] int64_t pinned() const { return pinned_; }

  [[nodiscard]] bool must_evict_for(int64_t incoming) const {
    return incoming > 0 && rows() + incoming > spec_.capacity;
  }

  // As many unpinned slots as bring the pool back to its capacity, or all. They end up pinned.
  Slots choose_victims(int64_t incoming);

 private:
  enum Mark : uint8_t { kUses = kMaxUses, kOccupied = 0x10, kLoading = 0x20, kDirty = 0x40 };

  bool try_pin(int64_t slot);

  PoolSpec spec_;
  uint8_t max_uses_;
  std::vector<int32_t> tables_;  // these three by slot, up to the highest ever taken
  std::vector<int64_t> ids_;
  std::vector<uint8_t> marks_;
  Slots free_;
  size_t hand_ = 0;
  std::vector<uint64_t> pins_;        // a bit per slot
  std::vector<int32_t> pins_in_use_;  // the words that are not zero
  int64_t pinned_ = 0;
};

}  // namespace tbe::store
