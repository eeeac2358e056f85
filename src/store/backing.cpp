#include "store/backing.h"

#include <utility>

namespace tbe::store {

Backing::Backing(std::shared_ptr<RowSource> source, std::vector<Initializer> initializers)
    : source_(std::move(source)), initializers_(std::move(initializers)) {}

Backing::~Backing() {
  if (last_.valid()) last_.wait();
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

// Where no thread can be started, the job runs when it is waited for.
Backing::Done Backing::enqueue(std::function<void()> job) {
  struct Link {
    Done previous;
    std::function<void()> job;
  };
  const auto run = [link = std::make_shared<Link>(Link{last_, std::move(job)})] {
    const Link own = std::move(*link);  // or each job would keep all earlier ones alive
    if (own.previous.valid()) own.previous.get();
    own.job();
  };
  last_ = std::async(std::launch::async | std::launch::deferred, run).share();
  return last_;
}

}  // namespace tbe::store
