// The least that any lookup or update must do: touch the cache lines of the given rows. Nothing is
// pooled, sorted or written out. Like the kernels, it is unrolled for rows of whole lines: with a
// loop over each row's lines, a processor gets fewer rows ahead, and the kernels would beat it.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "host/prefetch.h"

namespace {

using tbe::host::CacheLevel;
using tbe::host::kCacheLine;

constexpr int64_t kRowsPerTask = 4096;

// Some rows of one table. The caller gives one for each table, as a row of an int64 matrix.
struct Rows {
  char* table;
  int64_t bytes;  // of a row
  const int64_t* ids;
  int64_t count;
};

// Calls body(address) for each line of the row. kLines is 0, or the rows are so many whole lines.
template <int kLines, class Body>
TBE_INLINE void for_each_line(const Rows& rows, int64_t index, Body&& body) {
  char* const row = rows.table + rows.ids[std::min(index, rows.count - 1)] * rows.bytes;
  if constexpr (kLines > 0) {
    TBE_UNROLL
    for (int64_t line = 0; line < kLines; ++line) body(row + line * kCacheLine);
  } else {
    body(row);
    const auto skipped = static_cast<int64_t>(reinterpret_cast<uintptr_t>(row) % kCacheLine);
    for (int64_t at = kCacheLine - skipped; at < rows.bytes; at += kCacheLine) body(row + at);
  }
}

template <bool kWrite, CacheLevel kLevel, int kLines = 16>
void touch(const Rows rows, int lines_ahead) {
  if constexpr (kLines > 0) {
    if (rows.bytes != int64_t{kLines} * kCacheLine) {
      return touch<kWrite, kLevel, kLines - 1>(rows, lines_ahead);
    }
  }
  const int64_t ahead = std::max<int64_t>(lines_ahead / tbe::divide_up(rows.bytes, kCacheLine), 2);
  const auto prefetch = [](char* line) TBE_LAMBDA { tbe::host::prefetch<kLevel>(line); };
  for (int64_t row = 0; row < ahead; ++row) for_each_line<kLines>(rows, row, prefetch);
  for (int64_t row = 0; row < rows.count; ++row) {
    for_each_line<kLines>(rows, row + ahead, prefetch);
    for_each_line<kLines>(rows, row, [](volatile char* line) TBE_LAMBDA {
      const char value = *line;
      if (kWrite) *line = value;
    });
  }
}

template <bool kWrite>
void touch_all(const std::vector<Rows>& tasks, int lines_ahead, bool into_first_level,
               int threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (const Rows& task : tasks) {
    into_first_level ? touch<kWrite, CacheLevel::kFirst>(task, lines_ahead)
                     : touch<kWrite, CacheLevel::kSecond>(task, lines_ahead);
  }
}

}  // namespace

// Reads a byte of every line of every row and, if `write`, stores it back.
extern "C" __attribute__((visibility("default"))) void tbe_touch_rows(const void* tables,
                                                                      int table_count, bool write,
                                                                      int lines_ahead,
                                                                      bool into_first_level,
                                                                      int threads) {
  std::vector<Rows> tasks;
  for (int table = 0; table < table_count; ++table) {
    const Rows all = static_cast<const Rows*>(tables)[table];
    for (int64_t first = 0; first < all.count; first += kRowsPerTask) {
      tasks.push_back(
          {all.table, all.bytes, all.ids + first, std::min(all.count - first, kRowsPerTask)});
    }
  }
  (write ? touch_all<true> : touch_all<false>)(tasks, lines_ahead, into_first_level, threads);
}
