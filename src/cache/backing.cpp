#include "cache/backing.h"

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
    const std::vector<uint8_t> found = source_->read(*rows);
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

void Backing::write(std::shared_ptr<const Rows> rows) {
  enqueue([this, rows = std::move(rows)] {
    source_->write(*rows);
    rows_written += static_cast<int64_t>(rows->size());
    bytes_written += static_cast<int64_t>(rows->bytes());
  });
}

void Backing::check() const {
  if (last_.valid() && last_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    last_.get();
  }
}

void Backing::wait() const {
  if (last_.valid()) last_.get();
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
