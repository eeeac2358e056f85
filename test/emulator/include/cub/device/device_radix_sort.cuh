// Stands in for CUB's radix sort, giving no more than its documentation promises.

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

#include "cuda_runtime.h"
#include "emulator/cub_support.h"
#include "emulator/emulator.h"

namespace cub {

template <class T>
struct DoubleBuffer {
  DoubleBuffer() = default;
  DoubleBuffer(T* current, T* alternate) : d_buffers{current, alternate} {}

  T* Current() { return d_buffers[selector]; }
  T* Alternate() { return d_buffers[selector ^ 1]; }

  T* d_buffers[2] = {};  // NOLINT(modernize-avoid-c-arrays): the type is CUB's.
  int selector = 0;
};

class DeviceRadixSort {
 public:
  // Stable. The seed decides which buffers get the result; the other two get poison.
  template <class Key, class Value, class Count>
  static cudaError_t SortPairs(void* storage, size_t& storage_bytes, DoubleBuffer<Key>& keys,
                               DoubleBuffer<Value>& values, Count count, int begin_bit = 0,
                               int end_bit = kBits<Key>, cudaStream_t stream = nullptr) {
    namespace emulator = tbe::emulator;
    if (begin_bit < 0 || begin_bit > end_bit || end_bit > kBits<Key>) {
      throw emulator::Fault("SortPairs: the range of bits does not lie within the key");
    }
    if (!emulator::detail::claim_temporary_storage("SortPairs", storage, storage_bytes, count,
                                                   stream)) {
      return cudaSuccess;
    }

    const Key* unsorted_keys = keys.Current();
    const Value* unsorted_values = values.Current();
    if (emulator::detail::flip_coin()) {
      keys.selector ^= 1;
      values.selector ^= 1;
    }
    emulator::detail::enqueue(stream, [=]() mutable {
      std::vector<std::pair<Key, Value>> pairs(count);
      for (size_t i = 0; i < pairs.size(); ++i) pairs[i] = {unsorted_keys[i], unsorted_values[i]};
      std::stable_sort(pairs.begin(), pairs.end(), [=](const auto& a, const auto& b) {
        return digits(a.first, begin_bit, end_bit) < digits(b.first, begin_bit, end_bit);
      });
      for (size_t i = 0; i < pairs.size(); ++i) {
        keys.Current()[i] = pairs[i].first;
        values.Current()[i] = pairs[i].second;
      }
      emulator::poison(keys.Alternate(), pairs.size() * sizeof(Key));
      emulator::poison(values.Alternate(), pairs.size() * sizeof(Value));
    });
    return cudaSuccess;
  }

 private:
  template <class Key>
  static constexpr int kBits = sizeof(Key) * 8;

  // Bits [begin_bit, end_bit) of the key, with the sign flipped so that negative keys come first.
  template <class Key>
  static uint64_t digits(Key key, int begin_bit, int end_bit) {
    static_assert(std::is_integral_v<Key>, "only integer keys are emulated");
    if (begin_bit == end_bit) return 0;
    auto bits = static_cast<uint64_t>(key);
    if constexpr (std::is_signed_v<Key>) bits ^= uint64_t{1} << (kBits<Key> - 1);
    return bits << (64 - end_bit) >> (64 - end_bit + begin_bit);
  }
};

}  // namespace cub
