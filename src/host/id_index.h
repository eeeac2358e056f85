// A hash map from ids to int32 values, in which a lookup reads one cache line that can be asked
// for in advance. General maps read two, the second depending on the first.
#pragma once

#include <algorithm>
#include <cstdint>

#include "host/pages.h"
#include "host/prefetch.h"

namespace tbe::host {

// Threads fill neighbouring indexes, so each has a cache line of its own.
class alignas(kCacheLine) IdIndex {
 public:
  static constexpr int32_t kNone = -1;

  IdIndex() { allocate(kFirstBits); }

  // Every bit of the id reaches the high bits, which choose the bucket. They must not be those that
  // choose a shard, or a rank would use only a part of its buckets.
  static uint64_t hash(int64_t id) {
    auto bits = static_cast<uint64_t>(id);
    bits = (bits ^ (bits >> 32)) * 0xff51afd7ed558ccdULL;
    return (bits ^ (bits >> 32)) * 0xc4ceb9fe1a85ec53ULL;
  }

  [[nodiscard]] size_t size() const { return size_; }

  // So many more ids can then be inserted without an allocation.
  void reserve(size_t more) {
    int bits = 64 - shift_;
    while (size_ + more > kMeanEntries << bits) ++bits;
    if (bits > 64 - shift_) grow(bits);
  }

  // Calls body(id, value) for each id, in no promised order.
  template <class Body>
  void for_each(Body&& body) const {
    for (const Bucket* bucket = buckets_; bucket <= buckets_ + mask_; ++bucket) {
      for (int entry = 0; entry < kEntries; ++entry) {
        if (bucket->ids[entry] != kEmpty) body(bucket->ids[entry], bucket->successors[entry] - 1);
      }
    }
  }

  void prefetch(int64_t id) const { host::prefetch(buckets_ + home(id)); }

  // No id may be -1, here and below.
  [[nodiscard]] int32_t find(int64_t id) const {
    for (size_t at = home(id), left = mask_;; at = (at + 1) & mask_, --left) {
      const Bucket& bucket = buckets_[at];
      int32_t successor = 0;  // without a branch: which entry matches cannot be predicted
      TBE_UNROLL
      for (int entry = 0; entry < kEntries; ++entry) {
        successor |= bucket.successors[entry] & -static_cast<int32_t>(bucket.ids[entry] == id);
      }
      if (successor != 0 || bucket.passed == 0 || left == 0) return successor - 1;
    }
  }

  // The id must be new, and the value neither kNone nor the greatest int32.
  void insert(int64_t id, int32_t value) {
    if (size_ >= kMeanEntries * (mask_ + 1)) reserve(1);
    place(id, value + 1);
    ++size_;
  }

  // The next two take an id that is there.
  void assign(int64_t id, int32_t value) {
    for (size_t at = home(id);; at = (at + 1) & mask_) {
      if (const int entry = buckets_[at].entry_of(id); entry < kEntries) {
        buckets_[at].successors[entry] = value + 1;
        return;
      }
    }
  }

  void erase(int64_t id) {
    --size_;
    for (size_t at = home(id);; --buckets_[at].passed, at = (at + 1) & mask_) {
      if (const int entry = buckets_[at].entry_of(id); entry < kEntries) {
        buckets_[at].ids[entry] = kEmpty;
        return;
      }
    }
  }

 private:
  static constexpr int kEntries = 5;
  static constexpr size_t kMeanEntries = 3;
  static constexpr int kFirstBits = 1;
  static constexpr int64_t kEmpty = -1;

  struct alignas(64) Bucket {
    int64_t ids[kEntries] = {kEmpty, kEmpty, kEmpty, kEmpty, kEmpty};
    int32_t successors[kEntries] = {};  // each value plus one
    uint32_t passed = 0;                // ids that found this bucket full and lie in a later one

    [[nodiscard]] int entry_of(int64_t id) const {
      return static_cast<int>(std::find(ids, ids + kEntries, id) - ids);
    }
  };

  [[nodiscard]] size_t home(int64_t id) const { return hash(id) >> shift_; }

  void allocate(int bits) {
    buckets_ = memory_.get<Bucket>(size_t{1} << bits);
    mask_ = (size_t{1} << bits) - 1;
    shift_ = 64 - bits;
    std::uninitialized_fill_n(buckets_, mask_ + 1, Bucket{});
  }

  void place(int64_t id, int32_t successor) {
    for (size_t at = home(id);; ++buckets_[at].passed, at = (at + 1) & mask_) {
      if (const int entry = buckets_[at].entry_of(kEmpty); entry < kEntries) {
        buckets_[at].ids[entry] = id;
        buckets_[at].successors[entry] = successor;
        return;
      }
    }
  }

  void grow(int bits) {
    IdIndex larger;
    larger.allocate(bits);
    larger.size_ = size_;
    for_each([&](int64_t id, int32_t value) { larger.place(id, value + 1); });
    *this = std::move(larger);
  }

  Scratch memory_;
  Bucket* buckets_ = nullptr;
  size_t mask_ = 0;
  int shift_ = 0;
  size_t size_ = 0;
};

}  // namespace tbe::host
