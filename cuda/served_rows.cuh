// Served tables: one kernel finds the address of each id's row, and POOL then reads the rows there.
#pragma once

#include "core/served_table.h"
#include "scratch.cuh"
#include "vector.cuh"

namespace tbe::cuda {

// Does nothing for a batch of other tables.
class ServedRowFinder {
 public:
  ServedRowFinder(const Batch& batch, Scratch& scratch);

  // Returns where the addresses will be. An id without a row has null.
  [[nodiscard]] const char* const* launch(const Stream& stream, const BatchView& view) const;

  struct Arrays {
    const ServedTable* tables = nullptr;
    const RowLayer* layers = nullptr;
    const char** rows = nullptr;
    char* drawn_rows = nullptr;  // room for each id's first weights, if a table has any
    int drawn_stride = 0;
  };

 private:
  Arrays arrays_;
};

// A ColumnReader for rows that have been found. The tables of one batch may differ in their row
// type, so that is a branch. Except in a sequence, all lanes of a warp take it alike.
template <int kColumns>
class FoundRowReader {
 public:
  static constexpr bool kIsScaled = true;
  static constexpr bool kIsWhole = false;
  static constexpr int kWidth = kColumns;
  static_assert(kWidth <= 4, "the codes of a lane must lie in one word");

  // A quantised row has its scale and bias in the first word, and these columns' codes in the
  // second.
  struct Part {
    bool has_row = false;
    Packed<float, kWidth> packed = {};
    float sample_weight = 1;
  };

  const int column;
  const int count;

  __device__ __forceinline__ FoundRowReader(const Ids& ids, const char* const* rows,
                                            const Table& table, int vector)
      : column(vector * kWidth),
        count(lesser(table.dim - column, kWidth)),
        sample_weights_(ids.sample_weights),
        rows_(reinterpret_cast<const unsigned long long*>(rows)),
        dtype_(table.weights.dtype),
        code_bits_(table.weights.code_bits) {}

  template <int kCount>
  __device__ __forceinline__ void fetch(unsigned first, int left, Part* parts) const {
    const char* rows[kCount];
    TBE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      rows[i] = reinterpret_cast<const char*>(i < left ? __ldg(rows_ + first + i) : 0);
    }
    TBE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      parts[i].has_row = rows[i] != nullptr;
      if (!parts[i].has_row) continue;
      load(rows[i], parts[i].packed.words);
      if (sample_weights_ != nullptr) parts[i].sample_weight = __ldg(sample_weights_ + first + i);
    }
  }

  [[nodiscard]] static __device__ __forceinline__ float scale(const Part& part) {
    return part.sample_weight;
  }

  [[nodiscard]] __device__ __forceinline__ Vector<kWidth> values(const Part& part) const {
    const uint32_t* words = part.packed.words;
    if (code_bits_ == 0) {
      Vector<kWidth> result;
      with_type(dtype_, [&](auto type) {
        Packed<decltype(type), kWidth> own;
        memcpy(&own, words, sizeof own);
        result = own.unpack();
      });
      return result;
    }
    const float scale = to_float(Float16{static_cast<uint16_t>(words[0])});
    const float bias = to_float(Float16{static_cast<uint16_t>(words[0] >> 16)});
    const uint32_t codes = words[1] >> (column * code_bits_ % 32);
    return Vector<kWidth>::of([&](int i) {
      const uint32_t code = codes >> (i * code_bits_) & ((1U << code_bits_) - 1);
      return fmaf(scale, static_cast<float>(code), bias);
    });
  }

 private:
  __device__ __forceinline__ void load(const char* row, uint32_t* words) const {
    if (code_bits_ != 0) {
      const auto* source = reinterpret_cast<const uint32_t*>(row);
      words[0] = __ldg(source);
      words[1] = __ldg(source + 1 + static_cast<unsigned>(column * code_bits_) / 32);
      return;
    }
    with_type(dtype_, [&](auto type) {
      const auto* source = reinterpret_cast<const decltype(type)*>(row) + column;
      const auto own = load_packed<kWidth, Access::kReadOnly, false>(source, count);
      memcpy(words, &own, sizeof own);
    });
  }

  const float* sample_weights_;
  const unsigned long long* rows_;  // __ldg loads no pointers
  DType dtype_;
  int code_bits_;
};

}  // namespace tbe::cuda
