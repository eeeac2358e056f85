#include "store/write_buffer.h"

#include <algorithm>
#include <utility>

#include "host/prefetch.h"

namespace tbe::store {
namespace {

// So small that malloc reuses the blocks of earlier buffers, and maps no fresh pages.
constexpr size_t kBlockBytes = size_t{64} << 10;

}  // namespace

void WriteBuffer::put(const RowKey& key, const char* row, size_t row_bytes) {
  const Change* earlier = find(key);
  const bool fits = earlier != nullptr && earlier->row_bytes == row_bytes;
  char* copy = fits ? earlier->row : allocate(row_bytes);
  std::copy_n(row, row_bytes, copy);
  change_of(key) = {key, copy, row_bytes};
}

void WriteBuffer::erase(const RowKey& key) { change_of(key) = {key}; }

const Change* WriteBuffer::find(const RowKey& key) const {
  const uint32_t number = slots_[slot_of(key)].number;
  return number == 0 ? nullptr : &changes_[number - 1];
}

void WriteBuffer::prefetch(const RowKey& key) const {
  host::prefetch(&slots_[key.hash() & (slots_.size() - 1)]);
}

size_t WriteBuffer::slot_of(const RowKey& key) const {
  const auto hash = static_cast<uint32_t>(key.hash());
  const size_t mask = slots_.size() - 1;
  for (size_t at = hash & mask;; at = (at + 1) & mask) {
    const Slot& slot = slots_[at];
    if (slot.number == 0 || (slot.hash == hash && changes_[slot.number - 1].key == key)) return at;
  }
}

Change& WriteBuffer::change_of(const RowKey& key) {
  if (2 * changes_.size() >= slots_.size()) grow();
  Slot& slot = slots_[slot_of(key)];
  if (slot.number == 0) {
    changes_.push_back({key});
    slot = {static_cast<uint32_t>(key.hash()), static_cast<uint32_t>(changes_.size())};
  }
  return changes_[slot.number - 1];
}

void WriteBuffer::grow() {
  std::vector<Slot> larger(2 * slots_.size());
  const size_t mask = larger.size() - 1;
  for (const Slot& slot : slots_) {
    if (slot.number == 0) continue;
    size_t at = slot.hash & mask;
    while (larger[at].number != 0) at = (at + 1) & mask;
    larger[at] = slot;
  }
  slots_ = std::move(larger);
}

char* WriteBuffer::allocate(size_t bytes) {
  if (bytes > free_bytes_) {
    const size_t block_bytes = std::max(kBlockBytes / bytes, size_t{1}) * bytes;
    std::unique_ptr<char[]> block(new char[block_bytes]);
    free_ = blocks_.emplace_back(std::move(block)).get();
    row_bytes_ += free_bytes_;  // which stay unused
    free_bytes_ = block_bytes;
  }
  row_bytes_ += bytes;
  free_bytes_ -= bytes;
  return std::exchange(free_, free_ + bytes);
}

}  // namespace tbe::store
