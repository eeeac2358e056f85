// Asking for cache lines ahead of their use.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace tbe::host {

constexpr int kCacheLine = 64;

// Into the second-level cache: it can wait for more lines at once than the first, and that number
// bounds the speed of scattered reads. Zen 4 gains from the hint; Zen 3 is indifferent to it.
TBE_INLINE void prefetch(const void* address) {
  __builtin_prefetch(address, /*rw=*/0, /*locality=*/2);
}

// The address is an integer because it may lie outside every array.
TBE_INLINE void prefetch_at(uintptr_t address) {
  prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
}

TBE_INLINE void prefetch_line_after(const void* address) {
  prefetch_at(reinterpret_cast<uintptr_t>(address) + kCacheLine);
}

TBE_INLINE void prefetch(const void* address, int64_t bytes) {
  const auto first = reinterpret_cast<uintptr_t>(address);
  const uintptr_t end = first + bytes;
  for (uintptr_t line = first & ~uintptr_t{kCacheLine - 1}; line < end; line += kCacheLine) {
    prefetch_at(line);
  }
}

template <int kBytes>
TBE_INLINE void prefetch_bytes(const void* address, bool starts_on_cache_line) {
  const auto* bytes = static_cast<const char*>(address);
  TBE_UNROLL
  for (int offset = 0; offset < kBytes; offset += kCacheLine) prefetch(bytes + offset);
  if (!starts_on_cache_line) prefetch(bytes + kBytes - 1);
}

}  // namespace tbe::host
