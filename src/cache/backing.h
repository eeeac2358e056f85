#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

#include "cache/initializer.h"
#include "store/store.h"

namespace tbe::cache {

using store::Keys;
using store::Rows;
using store::RowSource;

// A cache's line to its source. Reads and writes run in the background, one after another, so a
// read sees every write that was asked for before it.
//
// Rows that could not be written are kept, and reads find them. They are written again whenever
// the caller checks or waits, so a full disk loses nothing. A failed read means damage, and all
// later calls fail with its error.
class TBE_EXPORT Backing {
 public:
  using Done = std::shared_future<void>;

  // `initializers` has an entry per table, or none if all rows exist.
  Backing(std::shared_ptr<RowSource> source, std::vector<Initializer> initializers);
  ~Backing();

  Done read(std::shared_ptr<Rows> rows);
  void write(std::shared_ptr<Rows> rows);

  // Both throw while anything has failed. After wait(), the caller may use the source itself.
  void check();
  void wait();

  // To be called after wait().
  void set_initializers(std::vector<Initializer> initializers) {
    initializers_ = std::move(initializers);
  }

  std::atomic<int64_t> rows_read = 0;
  std::atomic<int64_t> bytes_read = 0;
  std::atomic<int64_t> rows_written = 0;
  std::atomic<int64_t> bytes_written = 0;

 private:
  Done enqueue(std::function<void()> job);
  void work();
  void write_waiting_rows();
  void read_waiting_rows(Rows& rows, std::vector<uint8_t>& found) const;

  std::shared_ptr<RowSource> source_;
  std::vector<Initializer> initializers_;
  Done last_;
  std::exception_ptr failure_;                       // the worker's alone
  std::deque<std::shared_ptr<const Rows>> waiting_;  // to be written; the worker's until wait()
  std::atomic<bool> has_failed_write_ = false;
  std::mutex mutex_;
  std::condition_variable has_jobs_;
  std::deque<std::packaged_task<void()>> jobs_;
  bool is_stopping_ = false;
  std::thread worker_;
};

}  // namespace tbe::cache
