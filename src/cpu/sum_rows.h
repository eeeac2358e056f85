// The sum of some rows, with the accumulators in registers: the loop under both pooling and the
// reduction of gradients.
//
// Rows has: Element, kScaled, row(i), scale(i), and prefetch<kBytes>(i, column), which asks for
// that part of a later row.
#pragma once

#include "cpu/quantised_rows.h"

namespace tbe::cpu::TBE_CPU_TARGET {

constexpr int kTileVectors = 8;
constexpr int kTileColumns = kTileVectors * kLanes;

TBE_INLINE int last_tile_column(int dim) { return (dim - 1) & ~(kTileColumns - 1); }

// Sums kWhole vectors from `column` on and, if kTail, `tail` more columns.
template <int kWhole, bool kTail, class Rows>
TBE_INLINE void sum_tile(const Rows& rows, int64_t begin, int64_t end, int column, int tail,
                         float factor, float* sum) {
  constexpr int kVectors = kWhole + (kTail ? 1 : 0);
  constexpr int kBytes = kVectors * kLanes * kBitsOf<typename Rows::Element> / 8;
  Floats totals[kVectors] = {};
  for (int64_t i = begin; i < end; ++i) {
    rows.template prefetch<kBytes>(i, column);
    const auto row = rows.row(i) + column;
    const float scale = Rows::kScaled ? rows.scale(i) : 1.0F;
    TBE_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      totals[v] +=
          scale * (v < kWhole ? load(row + v * kLanes) : load_first(row + v * kLanes, tail));
    }
  }
  TBE_UNROLL
  for (int64_t v = 0; v < kVectors; ++v) {
    float* target = sum + column + v * kLanes;
    v < kWhole ? store(target, factor * totals[v]) : store_first(target, factor * totals[v], tail);
  }
}

// A dim as full tiles and a last one of kWhole vectors and perhaps a tail.
template <int kWhole, bool kTail>
struct RowShape {
  int last_column;
  int tail;

  TBE_INLINE explicit RowShape(int dim) : last_column(last_tile_column(dim)), tail(dim % kLanes) {}

  // sum = factor * (row(begin) + ... + row(end - 1))
  template <class Rows>
  TBE_INLINE void sum(const Rows& rows, int64_t begin, int64_t end, float factor,
                      float* sum) const {
    for (int column = 0; column < last_column; column += kTileColumns) {
      sum_tile<kTileVectors, false>(rows, begin, end, column, 0, factor, sum);
    }
    sum_tile<kWhole, kTail>(rows, begin, end, last_column, tail, factor, sum);
  }
};

// Calls `body` with the RowShape of `dim`.
template <int kVectors = 1, class Body>
TBE_INLINE void with_row_shape(int dim, Body&& body) {
  if constexpr (kVectors < kTileVectors) {
    if (dim - last_tile_column(dim) > kVectors * kLanes)
      return with_row_shape<kVectors + 1>(dim, body);
  }
  if (dim % kLanes == 0) return body(RowShape<kVectors, false>(dim));
  body(RowShape<kVectors - 1, true>(dim));
}

}  // namespace tbe::cpu::TBE_CPU_TARGET
