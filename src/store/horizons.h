// Which rows of hashed tables are gone.
//
// Such a row ends with its stamp, a number that rises with the step in which it was last seen. The
// rows whose stamp is not above their table's horizon are gone. So forgetting any number of rows
// takes one assignment, and their room is reclaimed when a store comes across them.
#pragma once

#include <cstdint>
#include <cstring>
#include <mutex>
#include <vector>

namespace tbe::store {

// The horizon of a table whose rows have no stamp.
constexpr int64_t kNoHorizon = -1;

inline bool is_gone(const char* row, size_t row_bytes, int64_t horizon) {
  int64_t stamp = 0;
  if (horizon == kNoHorizon || row_bytes < sizeof stamp) return false;
  std::memcpy(&stamp, row + row_bytes - sizeof stamp, sizeof stamp);
  return stamp <= horizon;
}

// The trainer moves them while a store works in the background, so any thread may use them.
class Horizons {
 public:
  void set(size_t table, int64_t horizon) {
    const std::scoped_lock lock(mutex_);
    if (table >= horizons_.size()) horizons_.resize(table + 1, kNoHorizon);
    horizons_[table] = horizon;
  }

  [[nodiscard]] int64_t of(size_t table) const {
    const std::scoped_lock lock(mutex_);
    return table < horizons_.size() ? horizons_[table] : kNoHorizon;
  }

 private:
  mutable std::mutex mutex_;
  std::vector<int64_t> horizons_;
};

}  // namespace tbe::store
