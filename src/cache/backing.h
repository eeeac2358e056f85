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
// read sees every write that was asked for before it. Once one has failed, all later ones fail
// with its error: rows may be lost, and the source must not be taken for complete.
class TBE_EXPORT Backing {
 public:
  using Done = std::shared_future<void>;

  // `initializers` has an entry per table, or none if all rows exist.
  Backing(std::shared_ptr<RowSource> source, std::vector<Initializer> initializers);
  ~Backing();

  Done read(std::shared_ptr<Rows> rows);
  void write(std::shared_ptr<const Rows> rows);
  Done enqueue(std::function<void()> job);

  // Both throw if anything has failed. After wait(), the caller may use the source itself.
  void check() const;
  void wait() const;

  std::atomic<int64_t> rows_read = 0;
  std::atomic<int64_t> bytes_read = 0;
  std::atomic<int64_t> rows_written = 0;
  std::atomic<int64_t> bytes_written = 0;

 private:
  void work();

  std::shared_ptr<RowSource> source_;
  std::vector<Initializer> initializers_;
  Done last_;
  std::exception_ptr failure_;  // the worker's alone
  std::mutex mutex_;
  std::condition_variable has_jobs_;
  std::deque<std::packaged_task<void()>> jobs_;
  bool is_stopping_ = false;
  std::thread worker_;
};

}  // namespace tbe::cache
