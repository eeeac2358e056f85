#include "cache/census.h"

#include <algorithm>

namespace tbe::cache {

Census::Census(bool is_by_stamp, const SavedCensus& saved)
    : is_by_stamp_(is_by_stamp), horizon_(saved.horizon) {
  for (const auto& [stamp, rows] : saved.by_stamp) add(stamp, rows);
  rows_ = saved.rows;
}

SavedCensus Census::save() const { return {horizon_, rows_, oldest(rows_)}; }

void Census::add(int64_t stamp, int64_t rows) {
  rows_ += rows;
  if (!is_by_stamp_ || rows == 0) return;
  if (stamps_.insert(stamp).second) {
    if (free_places_.empty()) {
      free_places_.push_back(static_cast<int32_t>(counts_.size()));
      counts_.push_back(0);
    }
    places_.insert(stamp, free_places_.back());
    free_places_.pop_back();
  }
  counts_[places_.find(stamp)] += rows;
}

void Census::move(const int64_t* old_stamps, int64_t rows, int64_t stamp) {
  add(stamp, rows);
  if (!is_by_stamp_) {
    rows_ -= rows - std::count(old_stamps, old_stamps + rows, 0);
    return;
  }
  for (int64_t i = 0; i < rows; ++i) {
    if (old_stamps[i] != 0) remove(old_stamps[i]);
  }
}

void Census::erase(int64_t stamp) {
  const int32_t place = free_places_.emplace_back(places_.find(stamp));
  rows_ -= counts_[place];
  counts_[place] = 0;
  places_.erase(stamp);
  stamps_.erase(stamp);
}

RowsByStamp Census::oldest(int64_t rows) const {
  RowsByStamp result;
  for (auto stamp = stamps_.begin(); stamp != stamps_.end() && rows > 0; ++stamp) {
    rows -= result.emplace_hint(result.end(), *stamp, counts_[places_.find(*stamp)])->second;
  }
  return result;
}

void Census::raise_horizon(int64_t horizon) {
  horizon_ = greater(horizon_, horizon);
  while (!stamps_.empty() && *stamps_.begin() <= horizon_) erase(*stamps_.begin());
}

}  // namespace tbe::cache
