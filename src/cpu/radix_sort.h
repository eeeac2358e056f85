#pragma once

#include "cpu/kernels.h"
#include "host/team.h"

namespace tbe::cpu {

// A stable sort of entries by `key_bits` bits from `first_bit` up; higher bits must be 0. Entries
// with equal keys must already be in ascending order.
class RadixSort {
 public:
  RadixSort(int64_t size, int first_bit, int key_bits);

  // Each pass moves the entries to the other buffer. Returns the one to fill so that they end up
  // in `result`.
  [[nodiscard]] Entry* input(Entry* result, Entry* spare) const {
    return passes_ % 2 == 0 ? result : spare;
  }

  void run(Entry* result, Entry* spare, const host::Team& team) const;

 private:
  int64_t size_;
  int first_bit_;
  int passes_ = 0;  // none for so few entries that comparing is faster
  int digit_bits_ = 0;
};

}  // namespace tbe::cpu
