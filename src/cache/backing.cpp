#include "cache/backing.h"

#include <algorithm>
#include <map>
#include <utility>

namespace tbe::cache {

Backing::Backing(std::shared_ptr<RowSource> source, std::vector<Initializer> initializers)
    : source_(std::move(source)),
      initializers_(std::move(initializers)),
      worker_([this] { work(); }) {}

Backing::~Backing() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  has_jobs_.notify_one();
  worker_.join();
}

Backing::Done Backing::read(std::shared_ptr<Rows> rows) {
  return enqueue([this, rows = std::move(rows)] {
    std::vector<uint8_t> found = source_->read(*rows);
    if (!waiting_.empty()) read_waiting_rows(*rows, found);
    const Keys& keys = rows->keys();
    int64_t count = 0;
    for (size_t i = 0; i < rows->size(); ++i) {
      count += found[i];
      if (found[i] == 0) initializers_[keys.tables[i]].fill(keys.ids[i], rows->row(i));
    }
    rows_read += count;
    bytes_read += count * static_cast<int64_t>(rows->row_bytes());
  });
}

void Backing::read_waiting_rows(Rows& rows, std::vector<uint8_t>& found) const {
  std::map<std::pair<int32_t, int64_t>, const char*> latest;
  for (const auto& some : waiting_) {
    const Keys& keys = some->keys();
    for (size_t i = 0; i < keys.size(); ++i) latest[{keys.tables[i], keys.ids[i]}] = some->row(i);
  }
  for (size_t i = 0; i < rows.size(); ++i) {
    const auto row = latest.find({rows.keys().tables[i], rows.keys().ids[i]});
    if (row == latest.end()) continue;
    std::copy_n(row->second, rows.row_bytes(), rows.row(i));
    found[i] = 1;
  }
}

void Backing::write(std::shared_ptr<Rows> rows) {
  enqueue([this, rows = std::move(rows)] {
    if (rows->await_contents) std::exchange(rows->await_contents, nullptr)();
    waiting_.push_back(rows);
    try {
      write_waiting_rows();
    } catch (const std::exception&) {
      has_failed_write_ = true;  // the caller tries again, and so gets the error
    }
  });
}

void Backing::write_waiting_rows() {
  for (; !waiting_.empty(); waiting_.pop_front()) {
    const Rows& rows = *waiting_.front();
    source_->write(rows);
    rows_written += static_cast<int64_t>(rows.size());
    bytes_written += static_cast<int64_t>(rows.bytes());
  }
  has_failed_write_ = false;
}

void Backing::check() {
  const bool is_idle =
      last_.valid() && last_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  if (is_idle || has_failed_write_) wait();
}

void Backing::wait() {
  if (last_.valid()) last_.get();
  write_waiting_rows();
}

Backing::Done Backing::enqueue(std::function<void()> job) {
  std::packaged_task<void()> task([this, job = std::move(job)]() mutable {
    const std::function<void()> own = std::move(job);  // or the future would keep the job's rows
    try {
      if (failure_) std::rethrow_exception(failure_);
      own();
    } catch (...) {
      failure_ = std::current_exception();
      throw;
    }
  });
  const Done done = task.get_future().share();
  const std::scoped_lock lock(mutex_);
  jobs_.push_back(std::move(task));
  has_jobs_.notify_one();
  return last_ = done;
}

void Backing::work() {
  for (std::unique_lock lock(mutex_);; lock.lock()) {
    has_jobs_.wait(lock, [this] { return is_stopping_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    std::packaged_task<void()> task = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace tbe::cache
