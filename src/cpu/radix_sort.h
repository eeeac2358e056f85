#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "cpu/kernels.h"
#include "cpu/tuning.h"
#include "host/team.h"

namespace tbe::cpu {

// A stable sort of entries by `key_bits` bits from `first_bit` up; higher bits must be 0.
class RadixSort {
 public:
  struct alignas(64) Counts : std::array<uint32_t, size_t{1} << kMaxRadixBits> {};

  RadixSort(int64_t size, int first_bit, int key_bits);

  // Sorts the entries that fill(begin, end, target, count_key) writes to target[begin] up to
  // target[end]. It must call count_key(key) for each of them: one thread counts all digits of a
  // key as it is written, which saves it a reading of the entries in every pass.
  template <class Fill>
  void run(Entry* result, Entry* spare, const host::Team& team, Fill&& fill) const {
    // Each pass moves the entries to the other buffer, and the last must end in `result`.
    if (passes_ % 2 == 1) std::swap(result, spare);
    if (team.size() == 1 && passes_ == 1) return run_counting<1>(result, spare, fill);
    if (team.size() == 1 && passes_ == 2) return run_counting<2>(result, spare, fill);
    team.for_each_share(size_, [&](int /*share*/, int64_t begin, int64_t end) {
      fill(begin, end, result, [](uint64_t /*key*/) {});
    });
    run_passes(result, spare, team, nullptr);
  }

 private:
  template <int kPasses, class Fill>
  void run_counting(Entry* source, Entry* target, Fill&& fill) const {
    Counts counts[kPasses];
    const int bits = digit_bits_;
    const uint64_t mask = (uint64_t{1} << bits) - 1;
    for (Counts& each : counts) std::fill_n(each.begin(), mask + 1, 0);
    fill(0, size_, source, [&counts, bits, mask](uint64_t key) {
      ++counts[0][key & mask];
      if constexpr (kPasses == 2) ++counts[1][key >> bits];
    });
    run_passes(source, target, {}, counts);
  }

  // `counted` is null, or has the counts of every pass.
  void run_passes(Entry* source, Entry* target, const host::Team& team, Counts* counted) const;

  int64_t size_;
  int first_bit_;
  int passes_ = 0;  // none for so few entries that comparing is faster
  int digit_bits_ = 0;
};

}  // namespace tbe::cpu
