#include "host/pages.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <unordered_map>

#include "core/errors.h"

namespace tbe::host {
namespace {

constexpr size_t kKeptBlocks = 12;  // a sharded step has about so many messages and results
constexpr size_t kKeptBytes = size_t{1} << 30;

// The next batch is rarely of just the same size.
size_t with_headroom(size_t bytes) { return bytes + bytes / 8; }

void* allocate(size_t bytes) {
  const size_t alignment = bytes >= kHugePageBytes / 2 ? kHugePageBytes : 64;
  const size_t rounded = round_up(bytes, alignment);
  void* memory = std::aligned_alloc(alignment, rounded);
  if (memory == nullptr) throw std::runtime_error(concatenate("cannot allocate ", bytes, " bytes"));
  prefer_huge_pages(memory, rounded);
  return memory;
}

class BlockPool {
 public:
  // Never destroyed: tensors may outlive static objects.
  static BlockPool& instance() {
    static BlockPool* const pool = [] {
      pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                     [] { instance().mutex_.unlock(); });
      return new BlockPool;
    }();
    return *pool;
  }

  void* acquire(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const auto fit = std::find_if(idle_.begin(), idle_.end(), [&](void* block) {
      return bytes <= sizes_[block] && sizes_[block] <= 2 * bytes;
    });
    if (fit != idle_.end()) {
      void* block = *fit;
      idle_.erase(fit);
      idle_bytes_ -= sizes_[block];
      return block;
    }
    void* block = allocate(with_headroom(bytes));
    sizes_[block] = with_headroom(bytes);
    return block;
  }

  void release(void* block) {
    const std::scoped_lock lock(mutex_);
    idle_.push_front(block);
    idle_bytes_ += sizes_[block];
    while (idle_.size() > kKeptBlocks || idle_bytes_ > kKeptBytes) {
      void* oldest = idle_.back();
      idle_.pop_back();
      idle_bytes_ -= sizes_[oldest];
      sizes_.erase(oldest);
      std::free(oldest);
    }
  }

 private:
  std::mutex mutex_;
  std::unordered_map<void*, size_t> sizes_;
  std::deque<void*> idle_;  // most recently released first
  size_t idle_bytes_ = 0;
};

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < kHugePageBytes) return;
  const auto start = reinterpret_cast<uintptr_t>(address);
  const size_t skipped = round_up(start, sysconf(_SC_PAGESIZE)) - start;
  // Only advice: where it is refused, small pages give the same results.
  madvise(static_cast<char*>(address) + skipped, bytes - skipped, MADV_HUGEPAGE);
#endif
}

void trim_heap() { malloc_trim(0); }

void* acquire_block(size_t bytes) { return BlockPool::instance().acquire(bytes); }

void release_block(void* block) { BlockPool::instance().release(block); }

// The system does not count pages that cannot be written against its limit.
ReservedMemory::ReservedMemory(size_t bytes)
    : size_(bytes),
      mapped_bytes_(round_up(bytes, kHugePageBytes) + kHugePageBytes),
      mapping_(static_cast<char*>(mmap(nullptr, mapped_bytes_, PROT_READ,
                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  if (mapping_ == MAP_FAILED) {
    throw std::runtime_error(concatenate(
        "cannot reserve addresses for ", bytes,
        " bytes of rows; the process has too many tables in memory, or a limit such as ulimit -v"));
  }
  const auto address = reinterpret_cast<uintptr_t>(mapping_);
  data_ = mapping_ + (round_up(address, kHugePageBytes) - address);
  // The first part keeps small pages, so that a small table stays small.
  if (bytes > kHugePageBytes) prefer_huge_pages(data_ + kHugePageBytes, bytes - kHugePageBytes);
}

ReservedMemory::~ReservedMemory() { munmap(mapping_, mapped_bytes_); }

void ReservedMemory::grow_to(size_t bytes) {
  if (bytes <= usable_bytes_) return;
  const size_t usable = round_up(bytes, kHugePageBytes);
  if (mprotect(data_ + usable_bytes_, usable - usable_bytes_, PROT_READ | PROT_WRITE) != 0) {
    throw std::runtime_error(concatenate("cannot allocate ", bytes, " bytes"));
  }
  usable_bytes_ = usable;
}

void Scratch::Free::operator()(void* memory) const { std::free(memory); }

void Scratch::grow(size_t bytes) {
  memory_.reset();
  capacity_ = 0;
  memory_.reset(allocate(with_headroom(bytes)));
  capacity_ = with_headroom(bytes);
}

}  // namespace tbe::host
