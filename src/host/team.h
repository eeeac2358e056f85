#pragma once

#include <atomic>

#include "core/backend.h"

namespace tbe::host {

// Some threads that share out tasks. No result may depend on which of them takes which.
class Team {
 public:
  Team() = default;  // the calling thread alone
  Team(Runtime& runtime, int size) : runtime_(&runtime), size_(size) {}

  [[nodiscard]] int size() const { return size_; }

  // Calls body(task, worker) for each task, handing them out in order.
  template <class Body>
  void for_each(int64_t tasks, Body&& body) const {
    if (size_ == 1 || tasks <= 1) {
      for (int64_t task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    std::atomic<int64_t> next = 0;
    runtime_->run_workers(static_cast<int>(lesser<int64_t>(size_, tasks)), [&](int worker) {
      for (int64_t task = 0; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
        body(task, worker);
      }
    });
  }

  // Cuts [0, count) into size() even shares and calls body(share, begin, end) for each. A share
  // goes to the same thread every time, so it finds its part of the data in its own cache.
  template <class Body>
  void for_each_share(int64_t count, Body&& body) const {
    if (size_ == 1) return body(0, int64_t{0}, count);
    runtime_->run_workers(
        size_, [&](int share) { body(share, count * share / size_, count * (share + 1) / size_); });
  }

 private:
  Runtime* runtime_ = nullptr;
  int size_ = 1;
};

}  // namespace tbe::host
