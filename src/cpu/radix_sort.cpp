#include "cpu/radix_sort.h"

#include <algorithm>
#include <array>
#include <utility>

#include "cpu/tuning.h"
#include "host/prefetch.h"

namespace tbe::cpu {
namespace {

constexpr int64_t kMaxComparedEntries = 16;

using Counts = RadixSort::Counts;

struct Digit {
  int shift;
  size_t values;

  size_t operator()(Entry entry) const { return (entry >> shift) & (values - 1); }
};

// The loops below take entries in groups, and do all of a group's loads before its stores. That
// is faster where the processor may not guess that a load is independent of earlier stores.
constexpr int kGroup = 4;

template <class Body>
TBE_INLINE void for_each_group(const Entry* begin, const Entry* end, Body&& body) {
  for (; end - begin >= kGroup; begin += kGroup) body(begin, std::integral_constant<int, kGroup>{});
  for (; begin != end; ++begin) body(begin, std::integral_constant<int, 1>{});
}

void count_digits(const Entry* begin, const Entry* end, const Digit digit, Counts& counts) {
  std::fill_n(counts.begin(), digit.values, 0);
  for_each_group(begin, end, [&](const Entry* entries, auto size) TBE_LAMBDA {
    size_t digits[size] = {};
    for (int i = 0; i < size; ++i) digits[i] = digit(entries[i]);
    for (const size_t value : digits) ++counts[value];
  });
}

void counts_to_positions(Counts* shares, int share_count, size_t values) {
  uint32_t position = 0;
  if (share_count == 1) {
    for (size_t value = 0; value < values; ++value)
      position += std::exchange((*shares)[value], position);
    return;
  }
  for (size_t value = 0; value < values; ++value) {
    for (int share = 0; share < share_count; ++share) {
      position += std::exchange(shares[share][value], position);
    }
  }
}

void scatter(const Entry* begin, const Entry* end, const Digit digit, Counts& positions,
             Entry* target) {
  for_each_group(begin, end, [&](const Entry* entries, auto size) TBE_LAMBDA {
    Entry group[size];
    size_t places[size] = {};
    for (int i = 0; i < size; ++i) places[i] = digit(group[i] = entries[i]);
    for (size_t& place : places) place = positions[place]++;
    for (const size_t place : places) host::prefetch_line_after(target + place);
    for (int i = 0; i < size; ++i) target[places[i]] = group[i];
  });
}

void insertion_sort(Entry* begin, Entry* end, int first_bit) {
  const auto by_key = [=](Entry a, Entry b) { return a >> first_bit < b >> first_bit; };
  for (Entry* next = begin; next != end; ++next) {
    std::rotate(std::upper_bound(begin, next, *next, by_key), next, next + 1);
  }
}

}  // namespace

RadixSort::RadixSort(int64_t size, int first_bit, int key_bits)
    : size_(size), first_bit_(first_bit) {
  if (size <= kMaxComparedEntries || key_bits == 0) return;
  // More buckets than entries would cost more to clear and add up than they save.
  passes_ = divide_up(key_bits, std::min(bit_width(size), kMaxRadixBits));
  digit_bits_ = divide_up(key_bits, passes_);
}

void RadixSort::run_passes(Entry* source, Entry* target, const host::Team& team,
                           Counts* counted) const {
  if (size_ <= kMaxComparedEntries) return insertion_sort(source, source + size_, first_bit_);
  Counts own;
  std::vector<Counts> several(team.size() > 1 ? team.size() : 0);
  for (int pass = 0; pass < passes_; ++pass) {
    const Digit digit = {first_bit_ + pass * digit_bits_, size_t{1} << digit_bits_};
    Counts* shares = several.empty() ? &own : several.data();
    if (counted != nullptr) {
      shares = &counted[pass];
    } else {
      team.for_each_share(size_, [&](int share, int64_t begin, int64_t end) {
        count_digits(source + begin, source + end, digit, shares[share]);
      });
    }
    counts_to_positions(shares, team.size(), digit.values);
    team.for_each_share(size_, [&](int share, int64_t begin, int64_t end) {
      scatter(source + begin, source + end, digit, shares[share], target);
    });
    std::swap(source, target);
  }
}

}  // namespace tbe::cpu
