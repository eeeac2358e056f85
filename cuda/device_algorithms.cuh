// Every device-wide CUB call. Counts are ints, as older versions of CUB need; the ops refuse
// batches with more ids or offsets than that.
#pragma once

#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "launch.cuh"

namespace tbe::cuda {

// result[i] = combine(term(0), ..., term(i)). Without `storage`, it only sets the `bytes` needed.
template <class Term, class Combine, class Result>
void inclusive_scan(cudaStream_t stream, void* storage, size_t& bytes, int64_t count, Term term,
                    Combine combine, Result* result) {
  const auto terms = thrust::make_transform_iterator(thrust::counting_iterator<int64_t>(0), term);
  check(cub::DeviceScan::InclusiveScan(storage, bytes, terms, result, combine,
                                       static_cast<int>(count), stream),
        "scan");
}

// A stable sort by the low `key_bits` bits, from the first of two buffers into either. Returns
// which. Without `storage`, it only sets the `bytes` needed.
template <class Key, class Value>
int sort_pairs(cudaStream_t stream, void* storage, size_t& bytes, int64_t count, int key_bits,
               void* const keys[2], Value* const values[2]) {
  cub::DoubleBuffer<Key> key_buffers(static_cast<Key*>(keys[0]), static_cast<Key*>(keys[1]));
  cub::DoubleBuffer<Value> value_buffers(values[0], values[1]);
  check(cub::DeviceRadixSort::SortPairs(storage, bytes, key_buffers, value_buffers,
                                        static_cast<int>(count), 0, key_bits, stream),
        "sort");
  return key_buffers.selector;
}

}  // namespace tbe::cuda
