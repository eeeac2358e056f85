#pragma once

#include <functional>

#include "cache/slot_map.h"
#include "cache/usage.h"
#include "core/slot_copy.h"

namespace tbe::cache {

using store::Rows;

// The memory that the kernels see. It is used by the cache's caller, never in the background.
struct SlotMemory {
  Columns columns;
  int64_t* ids = nullptr;  // if not null, it gets the id of the row in each slot
  std::function<SlotCopy::Finish(const SlotCopy&)> copy;  // calls the back end whose memory this is
};

struct PoolSpec {
  int64_t capacity;  // rows that are kept
  int64_t limit;     // slots that there are; those beyond the capacity serve pinned rows only
  size_t row_bytes;
  SlotMemory memory;
  bool has_usage = false;  // whether a packed row ends with one
};

// The slots for rows of one size: which are dirty or pinned, and which to evict next.
//
// Eviction is by a clock. A use adds one to a slot's count, up to `max_uses`, and the hand takes
// one off; so 1 approximates LRU, and more approximates LFU.
class TBE_EXPORT SlotPool {
 public:
  static constexpr uint8_t kMaxUses = 15;

  SlotPool(PoolSpec spec, uint8_t max_uses);

  [[nodiscard]] const PoolSpec& spec() const { return spec_; }
  [[nodiscard]] bool is_dirty(int64_t slot) const { return (marks_[slot] & kDirty) != 0; }
  [[nodiscard]] bool is_loading(int64_t slot) const { return (marks_[slot] & kLoading) != 0; }
  [[nodiscard]] Usage* usage() { return usage_.data(); }

  // The slots are loading until load() fills them.
  void start_loading(const Slots& slots);
  void load(const Slots& slots, const Rows& rows);
  void release(const Slots& slots);
  void release_all();

  // Several threads may call this at once. Negative slots are skipped.
  void use(const int64_t* slots, int64_t count, bool writes);

  [[nodiscard]] Slots dirty_slots() const;
  // The rows may still be arriving from the device.
  [[nodiscard]] std::shared_ptr<Rows> save(const Slots& slots, Keys keys) const;
  void mark_clean(const Slots& slots);

  // Pins are worked out anew whenever rows must go, so a step without misses pays nothing for them.
  void unpin_all();
  void pin(const int64_t* slots, int64_t count);
  [[nodiscard]] int64_t pinned() const { return pinned_; }

  // There must be so many occupied slots that are not pinned. They end up pinned.
  Slots choose_victims(size_t count);

 private:
  enum Mark : uint8_t { kUses = kMaxUses, kOccupied = 0x10, kLoading = 0x20, kDirty = 0x40 };

  // A counter is nothing but its usage.
  [[nodiscard]] bool has_columns() const { return !spec_.memory.columns.columns.empty(); }
  bool try_pin(int64_t slot);

  PoolSpec spec_;
  uint8_t max_uses_;
  std::vector<uint8_t> marks_;  // by slot, up to the highest ever occupied
  std::vector<Usage> usage_;    // likewise, if the rows have any
  size_t hand_ = 0;
  std::vector<uint64_t> pins_;        // a bit per slot
  std::vector<int32_t> pins_in_use_;  // the words that are not zero
  int64_t pinned_ = 0;
};

}  // namespace tbe::cache
