// Merges the runs of a database in the background, so that reads search few of them and garbage
// takes little room. A run is a sorted set of rows: a level of RocksDB, or one file of level 0.
//
// RocksDB's own compactions are off. The levelled kind rewrites a row some tens of times, and the
// universal kind cannot tell new rows from garbage, and needs room for a second copy of all rows.
#pragma once

#include <rocksdb/db.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "store/horizons.h"

namespace tbe::store {

// Of a run that is added.
constexpr size_t kMaxRunBytes = size_t{24} << 20;

// One thread at a time may call its methods.
class Merger {
 public:
  // How to tell the garbage of a column family.
  enum class Contents : uint8_t {
    kSampledRows,  // a partition: its files have samples
    kFewRows,      // all but the oldest run is taken for garbage, since merging costs little
    kRecord,       // only the newest run counts
  };

  struct Family {
    rocksdb::ColumnFamilyHandle* handle;
    Contents contents;
  };

  Merger(rocksdb::DB& db, std::shared_ptr<const Horizons> horizons);
  Merger(const Merger&) = delete;
  Merger& operator=(const Merger&) = delete;

  // Abandons the merge that is running. The database can only be closed afterwards.
  ~Merger();

  void watch(std::vector<Family> families);

  // To be called after a run was added.
  void wake();

  // Returns once another run may be added, or with the error of a merge that was needed for that.
  rocksdb::Status wait_for_room();

 private:
  std::vector<Family> families();
  void work();

  rocksdb::DB& db_;
  std::shared_ptr<const Horizons> horizons_;
  double most_live_bytes_ = 0;  // at any call of wait_for_room

  std::mutex mutex_;  // for the rest
  std::condition_variable has_changed_;
  std::vector<Family> families_;
  bool is_awake_ = false;
  bool is_stopping_ = false;
  uint64_t rounds_begun_ = 0;  // a round is one merge, or finding that none is due
  uint64_t rounds_ended_ = 0;
  rocksdb::Status last_status_;
  std::thread worker_;
};

}  // namespace tbe::store
