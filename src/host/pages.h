// Host memory on huge pages. Rows are read at random, so with small pages nearly every row
// would miss the TLB too.
#pragma once

#include <cstddef>
#include <memory>

#include "core/portability.h"

namespace tbe::host {

constexpr size_t kHugePageBytes = size_t{2} << 20;

// Asks for huge pages under the part of the range that has not been touched yet.
TBE_EXPORT void prefer_huge_pages(void* address, size_t bytes);

// Gives the free pages inside the heap back to the system.
TBE_EXPORT void trim_heap();

// Memory for large results. A few released blocks are kept for reuse, because faulting in a fresh
// one can take longer than computing what goes in it. Thread-safe.
TBE_EXPORT void* acquire_block(size_t bytes);
TBE_EXPORT void release_block(void* block);

// A range of addresses whose first part can be used, and starts as zeros. It grows in place, so
// pointers into it stay valid. The rest reads as zeros, and takes no memory.
class TBE_EXPORT ReservedMemory {
 public:
  explicit ReservedMemory(size_t bytes);
  ReservedMemory(const ReservedMemory&) = delete;
  ReservedMemory& operator=(const ReservedMemory&) = delete;
  ~ReservedMemory();

  [[nodiscard]] char* data() const { return data_; }
  [[nodiscard]] size_t size() const { return size_; }

  // Makes at least the first so many bytes writable.
  void grow_to(size_t bytes);

 private:
  size_t size_;
  size_t mapped_bytes_;
  char* mapping_;
  char* data_;
  size_t usable_bytes_ = 0;
};

// Uninitialised memory that only grows, for reuse between steps.
class TBE_EXPORT Scratch {
 public:
  // Loses the contents if it has to grow.
  template <class T>
  T* get(size_t count) {
    if (count * sizeof(T) > capacity_) grow(count * sizeof(T));
    return static_cast<T*>(memory_.get());
  }

 private:
  struct Free {
    void operator()(void* memory) const;
  };

  void grow(size_t bytes);

  std::unique_ptr<void, Free> memory_;
  size_t capacity_ = 0;
};

}  // namespace tbe::host
