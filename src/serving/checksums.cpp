#include "serving/checksums.h"

#include "core/errors.h"
#include "core/rounding.h"

namespace tbe::serving {

uint64_t checksum(const char* data, int64_t bytes, int64_t first_word) {
  uint64_t sum = 0;
  uint64_t word = 0;
  for (; bytes >= int64_t{sizeof word}; bytes -= sizeof word, data += sizeof word) {
    std::memcpy(&word, data, sizeof word);
    sum += mix(word, first_word++);
  }
  if (bytes == 0) return sum;
  word = 0;
  std::memcpy(&word, data, bytes);
  return sum + mix(word, first_word);
}

BlockChecker::BlockChecker(std::string_view file, uint8_t* is_checked)
    : file_(file.data()),
      covered_bytes_(
          file.size() -
          lesser<size_t>(8 * count_blocks(static_cast<int64_t>(file.size())), file.size())),
      is_checked_(is_checked) {}

void BlockChecker::check_each(const void* const* addresses, int64_t count, int64_t bytes,
                              std::string_view array) {
  // A table that is in use has soon been checked whole, and so many flags are read as fast as one.
  constexpr uint64_t kFlagsPerAddress = 32;
  const uint64_t offset =
      reinterpret_cast<uintptr_t>(array.data()) - reinterpret_cast<uintptr_t>(file_);
  if (offset < covered_bytes_ && array.size() / kBlockBytes < kFlagsPerAddress * count) {
    const uint64_t first = offset / kBlockBytes;
    const uint64_t end = divide_up(lesser(offset + array.size(), covered_bytes_), kBlockBytes);
    if (std::memchr(is_checked_ + first, 0, end - first) == nullptr) return;
  }
  for (int64_t i = 0; i < count; ++i) check(addresses[i], bytes);
}

void BlockChecker::compare(uint64_t block) {
  if (damaged_block_ >= 0) return;
  const auto first = static_cast<int64_t>(block * kBlockBytes);
  const int64_t bytes = lesser(kBlockBytes, static_cast<int64_t>(covered_bytes_) - first);
  uint64_t stored = 0;
  std::memcpy(&stored, file_ + covered_bytes_ + block * sizeof stored, sizeof stored);
  if (bytes > 0 && checksum(file_ + first, bytes, first / 8) == stored) {
    __atomic_store_n(is_checked_ + block, 1, __ATOMIC_RELAXED);
  } else {
    damaged_block_ = static_cast<int64_t>(block);
  }
}

// Python tells this error from that of a bad batch by its first words.
void BlockChecker::throw_if_damaged() const {
  require(damaged_block_ < 0, "the file is damaged: the block from byte ",
          damaged_block_ * kBlockBytes, " on does not match its checksum");
}

}  // namespace tbe::serving
