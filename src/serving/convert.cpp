#include "serving/convert.h"

#include <algorithm>
#include <limits>

#include "host/prefetch.h"
#include "serving/checksums.h"

namespace tbe::serving {
namespace {

constexpr int64_t kIdsAhead = 16;

// A float type keeps what is not finite, but must not make it. Returns a column, or `dim`.
int first_misfit(const float* row, int dim, const RowArray& type) {
  // Nearly all rows pass this test, which is vectorised.
  int unusual = 0;
  for (int i = 0; i < dim; ++i) unusual += std::abs(row[i]) <= kLargestFloat16 ? 0 : 1;
  if (unusual == 0) return dim;
  const auto fits = [&](float value) {
    if (type.code_bits != 0) return std::abs(value) <= kLargestFloat16;
    return !std::isfinite(value) || with_type(type.dtype, [&](auto element) {
      return std::isfinite(to_float(from_float<decltype(element)>(value)));
    });
  };
  return static_cast<int>(std::find_if_not(row, row + dim, fits) - row);
}

}  // namespace

int64_t pack_rows(const float* values, int64_t count, int dim, const RowArray& target,
                  const host::Team& team) {
  constexpr int64_t kNone = std::numeric_limits<int64_t>::max();
  std::vector<int64_t> misfits(team.size(), kNone);
  team.for_each_share(count, [&](int share, int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const float* row = values + index * dim;
      if (const int column = first_misfit(row, dim, target); column < dim) {
        misfits[share] = index * dim + column;
        return;
      }
      pack_row([row](int column) { return row[column]; }, dim, target, target.row(index));
    }
  });
  const int64_t first = *std::min_element(misfits.begin(), misfits.end());
  return first == kNone ? -1 : first;
}

void build_index(const int64_t* ids, int64_t count, uint32_t* entries) {
  const RowIndex index(count);
  std::fill_n(entries, index.size, 0);
  for (int64_t position = 0; position < count; ++position) {
    host::prefetch(entries +
                   index.home(RowIndex::hash(ids[lesser(position + kIdsAhead, count - 1)])));
    const uint64_t hash = RowIndex::hash(ids[position]);
    uint64_t at = index.home(hash);
    while (entries[at] != 0) at = index.next(at);
    entries[at] = index.entry(hash, position);
  }
}

void checksum_pieces(const char* data, int64_t bytes, int64_t piece_bytes,
                     std::optional<int64_t> first_word, uint64_t* sums, const host::Team& team) {
  team.for_each_share(divide_up(bytes, piece_bytes),
                      [&](int /*share*/, int64_t piece, int64_t end) {
                        for (; piece < end; ++piece) {
                          const int64_t first = piece * piece_bytes;
                          sums[piece] = checksum(data + first, lesser(piece_bytes, bytes - first),
                                                 first_word ? *first_word + first / 8 : 0);
                        }
                      });
}

}  // namespace tbe::serving
