#include "cache/row_cap.h"

#include <algorithm>
#include <utility>

#include "core/row_sharding.h"

namespace tbe::cache {
namespace {

// What each rank tells of each table.
enum Report : uint8_t { kRows, kTrained, kTrainedHash, kReportSize };

// Any of them tells where this rank's range lies among the others'.
uint64_t one_trained_hash(const CappedTable& table) {
  return table.trained.empty() ? 0 : RowSharding::hash(table.ids[table.trained[0]]);
}

// Fills the step's cohorts from the last down. None but the first gets more than a tenth of the cap
// and one row; the first is used only when the others alone are over the cap. Other ranks have
// `above` rows of higher hashes.
void divide_into_cohorts(const CappedTable& table, int64_t above) {
  const int64_t size = table.cap / 10 + 1;
  if (above + static_cast<int64_t>(table.trained.size()) <= size) return;
  std::vector<std::pair<uint64_t, int32_t>> rows;
  rows.reserve(table.trained.size());
  for (const int32_t slot : table.trained)
    rows.emplace_back(RowSharding::hash(table.ids[slot]), slot);

  for (auto first = rows.begin(); first != rows.end();) {
    const int64_t place = above + (first - rows.begin());
    const int64_t down = lesser(place / size, kLastTrainedCohort);
    const int64_t left = rows.end() - first;
    const auto last =
        first + (down == kLastTrainedCohort ? left : lesser(left, size - place % size));
    std::nth_element(first, last, rows.end(), std::greater<>());
    if (down > 0) {
      const int64_t stamp = table.usage[first->second].stamp;
      table.census.add(stamp - down, last - first);
      table.census.remove(stamp, last - first);
      for (auto row = first; row != last; ++row) table.usage[row->second].stamp = stamp - down;
    }
    first = last;
  }
}

// Each rank names as many of its oldest rows as would do alone.
void forget_oldest(const std::vector<CappedTable>& tables, const Numbers& excess,
                   const Gather& gather) {
  Numbers own;
  for (int64_t index = 0; index < static_cast<int64_t>(tables.size()); ++index) {
    for (const auto& [stamp, rows] : tables[index].census.oldest(excess[index])) {
      own.insert(own.end(), {index, stamp, rows});
    }
  }
  std::vector<RowsByStamp> oldest(tables.size());
  for (const Numbers& of_rank : gather(own)) {
    for (size_t i = 0; i < of_rank.size(); i += 3)
      oldest[of_rank[i]][of_rank[i + 1]] += of_rank[i + 2];
  }
  for (size_t index = 0; index < tables.size(); ++index) {
    int64_t left = excess[index];
    for (auto at = oldest[index].begin(); left > 0; left -= at++->second) {
      tables[index].census.raise_horizon(at->first);
    }
  }
}

}  // namespace

void keep_caps(const std::vector<CappedTable>& tables, const Gather& gather,
               const host::Team& team) {
  if (tables.empty()) return;
  Numbers own;
  for (const CappedTable& table : tables) {
    own.insert(own.end(), {table.census.rows(), static_cast<int64_t>(table.trained.size()),
                           static_cast<int64_t>(one_trained_hash(table))});
  }
  const std::vector<Numbers> reports = gather(own);

  Numbers excess(tables.size());
  team.for_each(static_cast<int64_t>(tables.size()), [&](int64_t index, int /*worker*/) {
    const CappedTable& table = tables[index];
    int64_t above = 0;
    excess[index] = -table.cap;
    for (const Numbers& of_rank : reports) {
      const int64_t* report = &of_rank[index * kReportSize];
      excess[index] += report[kRows];
      const bool is_above = static_cast<uint64_t>(report[kTrainedHash]) > one_trained_hash(table);
      above += is_above ? report[kTrained] : 0;
    }
    divide_into_cohorts(table, above);
  });
  if (*std::max_element(excess.begin(), excess.end()) > 0) forget_oldest(tables, excess, gather);
}

}  // namespace tbe::cache
