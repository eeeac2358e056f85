// Asking for cache lines ahead of their use.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace tbe::host {

constexpr int kCacheLine = 64;

// The second level can wait for more lines at once than the first, and that number bounds the speed
// of scattered reads from memory. Zen 4 gains from the hint; Zen 3 is indifferent to it.
enum class CacheLevel : uint8_t { kFirst, kSecond };

template <CacheLevel kLevel = CacheLevel::kSecond>
TBE_INLINE void prefetch(const void* address) {
  __builtin_prefetch(address, /*rw=*/0, /*locality=*/kLevel == CacheLevel::kFirst ? 3 : 2);
}

// The address is an integer because it may lie outside every array.
template <CacheLevel kLevel = CacheLevel::kSecond>
TBE_INLINE void prefetch_at(uintptr_t address) {
  prefetch<kLevel>(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
}

TBE_INLINE void prefetch_line_after(const void* address) {
  prefetch_at(reinterpret_cast<uintptr_t>(address) + kCacheLine);
}

template <CacheLevel kLevel = CacheLevel::kSecond>
TBE_INLINE void prefetch(const void* address, int64_t bytes) {
  const auto first = reinterpret_cast<uintptr_t>(address);
  const uintptr_t end = first + bytes;
  for (uintptr_t line = first & ~uintptr_t{kCacheLine - 1}; line < end; line += kCacheLine) {
    prefetch_at<kLevel>(line);
  }
}

template <int kBytes, CacheLevel kLevel = CacheLevel::kSecond>
TBE_INLINE void prefetch_bytes(const void* address, bool starts_on_cache_line) {
  const auto* bytes = static_cast<const char*>(address);
  TBE_UNROLL
  for (int offset = 0; offset < kBytes; offset += kCacheLine) prefetch<kLevel>(bytes + offset);
  if (!starts_on_cache_line) prefetch<kLevel>(bytes + kBytes - 1);
}

}  // namespace tbe::host
