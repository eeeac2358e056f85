// How many rows of a hashed table have each stamp. From that alone follow the number of its rows,
// and where its horizon must lie to keep them within a cap.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "host/id_index.h"

namespace tbe::cache {

using RowsByStamp = std::map<int64_t, int64_t>;

// What a store's commit keeps of it.
struct SavedCensus {
  int64_t horizon = 0;
  int64_t rows = 0;
  RowsByStamp by_stamp;  // empty if the table forgets nothing
};

class TBE_EXPORT Census {
 public:
  // A table that forgets nothing only needs the total.
  explicit Census(bool is_by_stamp = false, const SavedCensus& saved = {});

  [[nodiscard]] SavedCensus save() const;
  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] int64_t horizon() const { return horizon_; }

  // `stamp` is above the horizon, here and below.
  void add(int64_t stamp, int64_t rows);

  void remove(int64_t stamp, int64_t rows = 1) {
    rows_ -= rows;
    if (!is_by_stamp_) return;
    int64_t& count = counts_[places_.find(stamp)];
    count -= rows;
    if (count == 0) erase(stamp);
  }

  // Gives so many rows that stamp. An old stamp of 0 stands for a new row.
  void move(const int64_t* old_stamps, int64_t rows, int64_t stamp);

  // The lowest stamps, as many as have so many rows together.
  [[nodiscard]] RowsByStamp oldest(int64_t rows) const;

  // The rows up to that stamp are then gone. A horizon never goes back.
  void raise_horizon(int64_t horizon);

 private:
  void erase(int64_t stamp);

  bool is_by_stamp_;
  int64_t horizon_;
  int64_t rows_ = 0;
  std::set<int64_t> stamps_;
  // Every trained row changes a count, and a hash index finds it much faster than a tree.
  host::IdIndex places_;
  std::vector<int64_t> counts_;
  std::vector<int32_t> free_places_;
};

}  // namespace tbe::cache
