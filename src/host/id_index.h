// A hash map from ids to int32 values, in which a lookup reads one cache line that can be asked
// for in advance. General maps read two, the second depending on the first.
#pragma once

#include <cstdint>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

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
        if (bucket->ids[entry] != kEmpty) body(bucket->ids[entry], bucket->values[entry]);
      }
    }
  }

  // No id may be -1, here and below. A loop that has an id's hash already can pass it.
  void prefetch(int64_t id) const { prefetch_hash(hash(id)); }
  void prefetch_hash(uint64_t hash) const { host::prefetch(buckets_ + (hash >> shift_)); }

  [[nodiscard]] int32_t find(int64_t id) const { return find(id, hash(id)); }

  [[nodiscard]] TBE_INLINE int32_t find(int64_t id, uint64_t hash) const {
    for (size_t at = hash >> shift_, left = mask_;; at = (at + 1) & mask_, --left) {
      const Bucket& bucket = buckets_[at];
      const int entry = bucket.entry_of(id);
      if (__builtin_expect(entry < kEntries, true)) return bucket.values[entry];
      if (bucket.passed == 0 || left == 0) return kNone;
    }
  }

  // The id must be new, and the value not kNone. Returns where the value lies, which holds until
  // the index grows or the id is erased.
  int32_t* insert(int64_t id, int32_t value) {
    if (size_ >= kMeanEntries * (mask_ + 1)) reserve(1);
    ++size_;
    return place(id, value);
  }

  // The id must be there.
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
    int32_t values[kEntries] = {};
    uint32_t passed = 0;  // ids that found this bucket full and lie in a later one

    // The first that has this id, or kEntries. It has no branch, which could not be predicted.
    [[nodiscard]] TBE_INLINE int entry_of(int64_t id) const {
#ifdef __SSE2__
      // SSE2 compares 32 bits at a time, so each id gets two bits, and needs both.
      const auto equal = [&](int pair) TBE_LAMBDA {
        const auto* address = reinterpret_cast<const __m128i*>(this) + pair;
        return _mm_cmpeq_epi32(_mm_load_si128(address), _mm_set1_epi64x(id));
      };
      const unsigned halves = _mm_movemask_epi8(_mm_packs_epi16(
          _mm_packs_epi32(equal(0), equal(1)), _mm_packs_epi32(equal(2), equal(2))));
      return __builtin_ctz((halves & halves >> 1 & 0x155U) | 1U << 2 * kEntries) / 2;
#else
      unsigned matches = 1U << kEntries;
      for (int entry = 0; entry < kEntries; ++entry)
        matches |= (ids[entry] == id ? 1U : 0U) << entry;
      return __builtin_ctz(matches);
#endif
    }
  };

  [[nodiscard]] size_t home(int64_t id) const { return hash(id) >> shift_; }

  void allocate(int bits) {
    buckets_ = memory_.get<Bucket>(size_t{1} << bits);
    mask_ = (size_t{1} << bits) - 1;
    shift_ = 64 - bits;
    std::uninitialized_fill_n(buckets_, mask_ + 1, Bucket{});
  }

  int32_t* place(int64_t id, int32_t value) {
    for (size_t at = home(id);; ++buckets_[at].passed, at = (at + 1) & mask_) {
      if (const int entry = buckets_[at].entry_of(kEmpty); entry < kEntries) {
        buckets_[at].ids[entry] = id;
        return &(buckets_[at].values[entry] = value);
      }
    }
  }

  void grow(int bits) {
    IdIndex larger;
    larger.allocate(bits);
    larger.size_ = size_;
    for_each([&](int64_t id, int32_t value) { larger.place(id, value); });
    *this = std::move(larger);
  }

  Scratch memory_;
  Bucket* buckets_ = nullptr;
  size_t mask_ = 0;
  int shift_ = 0;
  size_t size_ = 0;
};

}  // namespace tbe::host
