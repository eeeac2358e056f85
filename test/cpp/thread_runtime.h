#pragma once

#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <thread>

#include "core/backend.h"

namespace tbe::test {

// Plain threads and host memory.
class ThreadRuntime final : public Runtime {
 public:
  explicit ThreadRuntime(int threads) : threads_(threads) {}

  [[nodiscard]] int thread_count() const override { return threads_; }

  void run_workers(int workers, const std::function<void(int)>& work) override {
    std::vector<std::thread> threads;
    threads.reserve(workers);
    for (int worker = 0; worker < workers; ++worker) threads.emplace_back(work, worker);
    for (std::thread& thread : threads) thread.join();
  }

  [[nodiscard]] int device_index() const override { return 0; }
  [[nodiscard]] void* stream() const override { return nullptr; }

  std::shared_ptr<void> allocate_scratch(size_t bytes) override {
    return {std::aligned_alloc(64, round_up(bytes, 64)), std::free};
  }

  void warn(const std::string& message) override { throw std::logic_error(message); }

 private:
  int threads_;
};

}  // namespace tbe::test
