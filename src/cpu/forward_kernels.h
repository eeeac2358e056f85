// The kernels that read table rows bag by bag.
#pragma once

#include "core/size_limits.h"
#include "cpu/lanes.h"
#include "cpu/sum_rows.h"
#include "cpu/tuning.h"
#include "host/prefetch.h"

namespace tbe::cpu::TBE_CPU_TARGET {

template <class T, bool kIsScaled>
class ListedRows {
 public:
  using Element = T;
  static constexpr bool kScaled = kIsScaled;

  TBE_INLINE explicit ListedRows(const RowList& list)
      : list_(list), ahead_(rows_ahead(kLinesAheadForward, row_bytes())) {
    for (int i = 0; i < ahead_; ++i) host::prefetch(list_.rows[i], row_bytes());
  }

  [[nodiscard]] TBE_INLINE auto row(int64_t i) const {
    if constexpr (kIsCode<T>) {
      return CodePointer<kBitsOf<T>>::to_row(list_.rows[i]);
    } else {
      return static_cast<const T*>(list_.rows[i]);
    }
  }

  [[nodiscard]] TBE_INLINE float scale(int64_t i) const { return list_.scales[i]; }

  template <int kBytes>
  TBE_INLINE void prefetch(int64_t i, int column) const {
    const char* later = static_cast<const char*>(list_.rows[i + ahead_]);
    later += static_cast<unsigned>(column) * kBitsOf<T> / 8;
    if constexpr (kIsCode<T>) {
      // The row is made of aligned words, so the last one's line has the rest of it. These rows are
      // short, and so gain from going straight into the first level.
      constexpr auto kLevel = host::CacheLevel::kFirst;
      constexpr int kLastWord = (kBytes + 3) / 4 * 4;
      host::prefetch_bytes<kLastWord, kLevel>(later, true);
      host::prefetch<kLevel>(later + kLastWord);
    } else {
      host::prefetch_bytes<kBytes>(later, list_.starts_on_cache_lines);
    }
  }

  TBE_INLINE void prefetch_whole(int64_t i) const {
    host::prefetch(list_.rows[i + ahead_], row_bytes());
  }

 private:
  static constexpr int kHeaderBytes = kIsCode<T> ? kScaleAndBiasBytes : 0;

  [[nodiscard]] TBE_INLINE int row_bytes() const {
    return kHeaderBytes + divide_up(list_.dim * kBitsOf<T>, 8);
  }

  RowList list_;
  int ahead_;
};

// Calls body(output, begin, end, factor) for each bag.
template <class Body>
TBE_INLINE void for_each_bag(const PoolTask task, Body&& body) {
  int64_t begin = 0;
  for (int64_t bag = 0; bag < task.bags; ++bag) {
    const int64_t end = task.bounds == nullptr ? bag + 1 : task.bounds[bag + 1] - task.bounds[0];
    const float factor = task.average ? mean_scale(end - begin) : 1;
    body(task.output.at(bag * task.output_stride), begin, end, factor);
    begin = end;
  }
}

static void write_output(const PoolTask& task, const float* sum, void* output) {
  if (task.bypass_cache) {
    for (int column = 0; column < task.source.dim; column += kLanes) {
      stream(static_cast<float*>(output) + column, load(sum + column));
    }
    return;
  }
  with_type(task.output.dtype, [&](auto type) TBE_LAMBDA {
    convert_row(static_cast<decltype(type)*>(output), sum, task.source.dim);
  });
}

template <class Rows, class Shape>
static __attribute__((noinline)) void pool_bags(const PoolTask& task, const Shape shape) {
  const Rows rows(task.source);
  const bool in_place = task.output.dtype == DType::kFloat32 && !task.bypass_cache;
  alignas(host::kCacheLine) float staged[kMaxDim];
  for_each_bag(task, [&](void* output, int64_t begin, int64_t end, float factor) TBE_LAMBDA {
    shape.sum(rows, begin, end, factor, in_place ? static_cast<float*>(output) : staged);
    if (!in_place) write_output(task, staged, output);
  });
}

static void pool(const PoolTask& task) {
  with_row_type(task.source.dtype, task.source.code_bits, [&](auto type) TBE_LAMBDA {
    with_row_shape(task.source.dim, [&](auto shape) TBE_LAMBDA {
      if (task.source.scales == nullptr) {
        pool_bags<ListedRows<decltype(type), false>>(task, shape);
      } else {
        pool_bags<ListedRows<decltype(type), true>>(task, shape);
      }
    });
  });
  if (task.bypass_cache) finish_streaming();
}

static void dot(const DotTask& task) {
  const RowList& list = task.bags.source;
  const Lanes lanes{list.dim};
  alignas(host::kCacheLine) float gradient[kMaxDim];
  with_type(list.dtype, [&](auto type) TBE_LAMBDA {
    const ListedRows<decltype(type), false> rows(list);
    for_each_bag(task.bags, [&](void* output, int64_t begin, int64_t end, float factor) TBE_LAMBDA {
      with_type(task.bags.output.dtype, [&](auto output_type) TBE_LAMBDA {
        const auto* source = static_cast<const decltype(output_type)*>(output);
        lanes.for_each_slice([&](const auto& slice) TBE_LAMBDA {
          store(gradient + slice.column, factor * clip(slice.load(source), task.max_gradient));
        });
      });
      for (int64_t i = begin; i < end; ++i) {
        rows.prefetch_whole(i);
        Floats sum = {};
        lanes.for_each_slice([&](const auto& slice) TBE_LAMBDA {
          sum += slice.load(rows.row(i)) * load(gradient + slice.column);
        });
        const float scale = list.scales == nullptr ? 1.0F : list.scales[i];
        task.products[i] = scale == 0 ? 0 : scale * sum_lanes(sum);
      }
    });
  });
}

}  // namespace tbe::cpu::TBE_CPU_TARGET
