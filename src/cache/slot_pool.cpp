#include "cache/slot_pool.h"

#include <algorithm>
#include <utility>

#include "host/pages.h"
#include "host/prefetch.h"

namespace tbe::cache {

// Reserved in full, so that occupying a slot cannot fail. Untouched pages cost nothing.
SlotPool::SlotPool(PoolSpec spec, uint8_t max_uses)
    : spec_(std::move(spec)), max_uses_(max_uses), pins_(divide_up(spec_.limit, 64)) {
  marks_.reserve(spec_.limit);
  pins_in_use_.reserve(pins_.size());
  host::prefer_huge_pages(marks_.data(), marks_.capacity());
  usage_.reserve(spec_.has_usage ? spec_.limit : 0);
  host::prefer_huge_pages(usage_.data(), usage_.capacity() * sizeof(Usage));
}

void SlotPool::start_loading(const Slots& slots) {
  for (const size_t slot : slots) {
    if (slot >= marks_.size()) marks_.resize(slot + 1);
    marks_[slot] = kOccupied | kLoading;
  }
  if (spec_.has_usage) usage_.resize(marks_.size());
}

void SlotPool::load(const Slots& slots, const Rows& rows) {
  const auto copy_in = [&](const Columns& columns, const void* source, size_t row_bytes) {
    spec_.memory.copy({SlotCopy::Direction::kIntoSlots, columns, slots,
                       static_cast<char*>(const_cast<void*>(source)), row_bytes});
  };
  if (has_columns()) copy_in(spec_.memory.columns, rows.row(0), rows.row_bytes());
  for (size_t i = 0; spec_.has_usage && i < slots.size(); ++i) usage_[slots[i]] = usage_of(rows, i);
  if (spec_.memory.ids != nullptr) {
    const Column ids = {reinterpret_cast<char*>(spec_.memory.ids), sizeof(int64_t), 0};
    copy_in({{ids}}, rows.keys().ids.data(), sizeof(int64_t));
  }
  for (const int32_t slot : slots) marks_[slot] &= ~kLoading;
}

void SlotPool::release(const Slots& slots) {
  for (const int32_t slot : slots) marks_[slot] = 0;
}

void SlotPool::release_all() { marks_.clear(); }

// Threads that meet at a slot set the same flags; only a count can be lost.
void SlotPool::use(const int64_t* slots, int64_t count, bool writes) {
  constexpr int64_t kAhead = 32;
  const uint8_t dirty = writes ? kDirty : 0;
  const uint8_t max_uses = max_uses_;
  uint8_t* marks = marks_.data();
  for (int64_t i = 0; i < count; ++i) {
    host::prefetch(marks + greater<int64_t>(slots[lesser(i + kAhead, count - 1)], 0));
    if (slots[i] < 0) continue;
    const uint8_t old = __atomic_load_n(marks + slots[i], __ATOMIC_RELAXED);
    const uint8_t mark = (old | dirty) + ((old & kUses) < max_uses ? 1 : 0);
    // Hot rows are then only read, and their line can stay in every core's cache.
    if (mark != old) __atomic_store_n(marks + slots[i], mark, __ATOMIC_RELAXED);
  }
}

Slots SlotPool::dirty_slots() const {
  Slots slots;
  for (int32_t slot = 0; slot < static_cast<int32_t>(marks_.size()); ++slot) {
    if (is_dirty(slot)) slots.push_back(slot);
  }
  return slots;
}

std::shared_ptr<Rows> SlotPool::save(const Slots& slots, Keys keys) const {
  auto rows = std::make_shared<Rows>(std::move(keys), spec_.row_bytes);
  std::fill_n(rows->row(0), rows->bytes(), 0);
  if (has_columns()) {
    rows->await_contents =
        spec_.memory.copy({SlotCopy::Direction::kOutOfSlots, spec_.memory.columns, slots,
                           rows->row(0), spec_.row_bytes});
  }
  for (size_t i = 0; spec_.has_usage && i < slots.size(); ++i)
    set_usage(*rows, i, usage_[slots[i]]);
  return rows;
}

void SlotPool::mark_clean(const Slots& slots) {
  for (const int32_t slot : slots) marks_[slot] &= ~kDirty;
}

void SlotPool::unpin_all() {
  for (const int32_t word : pins_in_use_) pins_[word] = 0;
  pins_in_use_.clear();
  pinned_ = 0;
}

bool SlotPool::try_pin(int64_t slot) {
  uint64_t& word = pins_[slot / 64];
  if (word == 0) pins_in_use_.push_back(static_cast<int32_t>(slot / 64));
  const uint64_t bit = uint64_t{1} << (slot % 64);
  const bool is_new = (word & bit) == 0;
  word |= bit;
  pinned_ += is_new ? 1 : 0;
  return is_new;
}

void SlotPool::pin(const int64_t* slots, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if (slots[i] >= 0) try_pin(slots[i]);
  }
}

Slots SlotPool::choose_victims(size_t count) {
  Slots victims;
  victims.reserve(count);
  while (victims.size() < count) {
    hand_ = hand_ + 1 < marks_.size() ? hand_ + 1 : 0;
    uint8_t& mark = marks_[hand_];
    if ((mark & kUses) != 0) {
      --mark;
    } else if ((mark & kOccupied) != 0 && try_pin(static_cast<int64_t>(hand_))) {
      victims.push_back(static_cast<int32_t>(hand_));
    }
  }
  return victims;
}

}  // namespace tbe::cache
