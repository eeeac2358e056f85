// REDUCE: sums of gradient rows. The order of a sum follows from the run and the table's dim alone,
// never from where the run lies among the others.
#pragma once

#include "group.cuh"
#include "output_rows.cuh"

extern __shared__ uint4 tbe_shared_memory[];

namespace tbe::cuda {

// One row to add. A lane works out each term once and leaves it in shared memory, from where all
// the lanes that share the row read it with one instruction.
struct alignas(16) Term {
  const char* values;
  float scale;
};

__device__ __forceinline__ Term term_of(const Groups& groups, const OutputGradient& gradient,
                                        const Source& source) {
  return {gradient.at(source.position * groups.unit), source.scale};
}

// One lane's columns of a row: kWidth, or the fewer that are left at its end, or none.
struct Columns {
  int first;
  int count;
};

// Adds terms[0], terms[step], ... before `end` to `sum`, in that order.
template <class T, int kInFlight, bool kIsPlain, int kWidth>
__device__ __forceinline__ void add_terms_as(Vector<kWidth>& sum, const Term* terms, int end,
                                             int step, const Columns& columns, float limit) {
  // Without a first value, the compiler would reserve these registers from the kernel's start.
  Packed<T, kWidth> loaded[kInFlight] = {};
  float scales[kInFlight] = {};
  TBE_NO_UNROLL
  for (const int stride = kInFlight * step; end > 0; end -= stride, terms += stride) {
    TBE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (i * step >= end) break;
      const Term term = terms[ptrdiff_t{i} * step];
      loaded[i] = load_packed<kWidth, Access::kReadOnly, kIsPlain>(
          reinterpret_cast<const T*>(term.values) + columns.first, columns.count);
      scales[i] = term.scale;
    }
    TBE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (i * step >= end) break;
      sum = multiply_add(scales[i], clip(loaded[i].unpack(), kIsPlain ? kNoClipping : limit), sum);
    }
  }
}

// The same for any gradient. The unusual ones take more code per load, so fewer are unrolled.
template <int kInFlight, int kWidth>
__device__ __forceinline__ void add_terms(Vector<kWidth>& sum, const OutputGradient& gradient,
                                          const Term* terms, int end, int step,
                                          const Columns& columns) {
  with_type(gradient.values.dtype, [&](auto type) {
    using T = decltype(type);
    if (!gradient.is_plain) {
      add_terms_as<T, divide_up(kInFlight, 4), false>(sum, terms, end, step, columns,
                                                      gradient.limit);
    } else {
      add_terms_as<T, kInFlight, true>(sum, terms, end, step, columns, kNoClipping);
    }
  });
}

}  // namespace tbe::cuda
