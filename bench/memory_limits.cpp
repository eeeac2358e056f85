// The least that any lookup or update must do: touch the cache lines of the given rows, whose
// addresses are already known. Nothing is pooled, sorted or written out.
#include <cstdint>

#include "host/prefetch.h"

namespace {

constexpr uintptr_t kLine = tbe::host::kCacheLine;
constexpr int64_t kRowsPerTask = 2048;

template <class Body>
void for_each_line(int64_t address, int64_t bytes, Body&& body) {
  for (uintptr_t line = address & ~(kLine - 1); line < static_cast<uintptr_t>(address + bytes);
       line += kLine) {
    body(reinterpret_cast<volatile uint64_t*>(line));  // NOLINT(performance-no-int-to-ptr)
  }
}

template <bool kWrite>
void touch(const int64_t* addresses, const int32_t* bytes, int64_t rows, int ahead, int threads) {
#pragma omp parallel for schedule(dynamic, kRowsPerTask) num_threads(threads)
  for (int64_t row = 0; row < rows; ++row) {
    if (row + ahead < rows) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      tbe::host::prefetch(reinterpret_cast<const void*>(addresses[row + ahead]),
                          bytes[row + ahead]);
    }
    for_each_line(addresses[row], bytes[row], [](volatile uint64_t* line) {
      const uint64_t value = *line;
      if (kWrite) *line = value;
    });
  }
}

}  // namespace

// Reads a word of every line of every row and, if `write`, stores it back.
extern "C" __attribute__((visibility("default"))) void tbe_touch_rows(const int64_t* addresses,
                                                                      const int32_t* bytes,
                                                                      int64_t rows, int ahead,
                                                                      int threads, bool write) {
  (write ? touch<true> : touch<false>)(addresses, bytes, rows, ahead, threads);
}
