// A file of served tables ends with a checksum for each block of the bytes before them.
#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

#include "core/portability.h"

namespace tbe::serving {

constexpr int64_t kBlockBytes = 1 << 16;

// Any change within one word of eight bytes changes it. `first_word` is where they lie in the file.
TBE_EXPORT uint64_t checksum(const char* data, int64_t bytes, int64_t first_word);

// Of a file with this size, its checksums included.
constexpr int64_t count_blocks(int64_t file_bytes) {
  return divide_up(file_bytes, kBlockBytes + int64_t{sizeof(uint64_t)});
}

// Checks each block when it is first read, so that opening a file need not read it all. It lives
// for one call, whose threads share it.
class TBE_EXPORT BlockChecker {
 public:
  // `is_checked` has a flag for each block, and is shared by all calls on this file.
  BlockChecker(std::string_view file, uint8_t* is_checked);

  // For up to a block of bytes. It passes over those that lie outside the file.
  TBE_INLINE void check(const void* address, int64_t bytes) {
    const uint64_t offset =
        reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(file_);
    if (offset >= covered_bytes_) return;
    check_block(offset / kBlockBytes);
    check_block((lesser(offset + bytes, covered_bytes_) - 1) / kBlockBytes);
  }

  // The same for each of these addresses. Those that lie in the file are all within `array`.
  void check_each(const void* const* addresses, int64_t count, int64_t bytes,
                  std::string_view array);

  TBE_INLINE void check_block(uint64_t block) {
    if (__atomic_load_n(is_checked_ + block, __ATOMIC_RELAXED) == 0) compare(block);
  }

  // The checks themselves never throw, since they run in the runtime's threads.
  void throw_if_damaged() const;

 private:
  void compare(uint64_t block);

  const char* file_;
  uint64_t covered_bytes_;
  uint8_t* is_checked_;
  std::atomic<int64_t> damaged_block_ = -1;
};

}  // namespace tbe::serving
