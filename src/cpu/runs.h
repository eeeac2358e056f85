// The runs of equal rows among sorted entries, and the kernels that sum their gradients.
#pragma once

#include "cpu/lanes.h"
#include "cpu/sum_rows.h"
#include "cpu/tuning.h"
#include "host/prefetch.h"

namespace tbe::cpu::TBE_CPU_TARGET {

template <bool kWeighted>
class EntryRows {
 public:
  using Element = float;
  static constexpr bool kScaled = kWeighted;

  // Entries up to `size` may be read to prefetch.
  TBE_INLINE EntryRows(const GradientRows& gradients, const Entry* entries, int64_t size)
      : gradients_(gradients),
        entries_(entries),
        prefetch_end_(gradients.likely_cached ? 0 : size - kAhead) {}

  [[nodiscard]] TBE_INLINE const float* row(int64_t i) const {
    const Entry source = entries_[i] & source_mask_;
    const Entry index = kWeighted ? gradients_.weighted[source].gradient_row : source;
    return gradients_.base + static_cast<int64_t>(index) * gradients_.stride;
  }

  [[nodiscard]] TBE_INLINE float scale(int64_t i) const {
    return gradients_.weighted[entries_[i] & source_mask_].weight;
  }

  template <int kBytes>
  TBE_INLINE void prefetch(int64_t i, int column) const {
    if (i < prefetch_end_) host::prefetch_bytes<kBytes>(row(i + kAhead) + column, true);
  }

  TBE_INLINE void prefetch_whole(int64_t i) const {
    if (i < prefetch_end_) host::prefetch(row(i + kAhead), gradients_.dim * int{sizeof(float)});
  }

 private:
  static constexpr int64_t kAhead = kGradientRowsAhead;

  GradientRows gradients_;
  const Entry* entries_;
  Entry source_mask_ = (Entry{1} << gradients_.source_bits) - 1;
  int64_t prefetch_end_;
};

// Calls `body` with the EntryRows and the RowShape that fit.
template <class Body>
TBE_INLINE void with_entry_rows(const GradientRows& gradients, const Entry* entries, int64_t size,
                                Body&& body) {
  with_row_shape(gradients.dim, [&](auto shape) TBE_LAMBDA {
    if (gradients.weighted == nullptr) {
      body(EntryRows<false>(gradients, entries, size), shape);
    } else {
      body(EntryRows<true>(gradients, entries, size), shape);
    }
  });
}

static void sum_entries(const GradientRows& gradients, const Entry* entries, int64_t size,
                        float* sum) {
  with_entry_rows(gradients, entries, size, [&](const auto& rows, auto shape) TBE_LAMBDA {
    shape.sum(rows, 0, size, 1.0F, sum);
  });
}

// Where the runs of a span start, and their rows.
class Runs {
 public:
  // Without a branch: where runs end is what a processor cannot predict.
  TBE_INLINE explicit Runs(const Span& span) {
    const int bits = span.gradients.source_bits;
    const Entry* entries = span.entries;
    const int64_t size = span.size;
    int count = 0;
    int64_t i = append_key_changes(entries, size, bits, rows_, starts_, count);
    Entry previous = i == 0 ? ~Entry{0} : entries[i - 1] >> bits;
    for (; i < size; ++i) {
      const Entry row = entries[i] >> bits;
      starts_[count] = static_cast<int32_t>(i);
      rows_[count] = static_cast<int64_t>(row);
      count += row != previous ? 1 : 0;
      previous = row;
    }
    count_ = count;
    starts_[count] = static_cast<int32_t>(size);
    for (int run = count; run < count + kMaxRowsAhead; ++run) rows_[run] = rows_[count - 1];
  }

  [[nodiscard]] TBE_INLINE int count() const { return count_; }
  [[nodiscard]] TBE_INLINE int32_t start(int run) const { return starts_[run]; }

  // Valid up to kMaxRowsAhead past the last run.
  [[nodiscard]] TBE_INLINE int64_t row(int run) const { return rows_[run]; }

 private:
  int count_ = 0;
  int32_t starts_[kMaxSpanEntries + kLanes];
  int64_t rows_[kMaxSpanEntries + kMaxRowsAhead];
};

// The summed gradient of each run. It is small, so that a loop can keep its own copy in registers.
class RunSums {
 public:
  TBE_INLINE explicit RunSums(const Span& span)
      : span_(&span),
        unweighted_(span.gradients, span.entries, span.size),
        is_weighted_(span.gradients.weighted != nullptr) {
    with_entry_rows(span.gradients, span.entries, span.size, [&](auto rows, auto shape) TBE_LAMBDA {
      sum_ = &sum<decltype(rows), decltype(shape)>;
    });
  }

  // Sums into `room`, unless the gradient already stands somewhere and `may_change` is false.
  // kVectors is as for LanesOf.
  template <int kVectors>
  TBE_INLINE float* of(const Runs& runs, int run, float* room, bool may_change) const {
    const int32_t begin = runs.start(run);
    const int32_t end = runs.start(run + 1);
    if (end - begin > 1 || is_weighted_ || may_change) {
      sum_(*span_, begin, end, room);
      return room;
    }
    if constexpr (kVectors > 0) {
      unweighted_.prefetch<kVectors* int{sizeof(Floats)}>(begin, 0);
    } else {
      unweighted_.prefetch_whole(begin);
    }
    return const_cast<float*>(unweighted_.row(begin));
  }

 private:
  template <class Rows, class Shape>
  static void sum(const Span& span, int32_t begin, int32_t end, float* sum) {
    const Rows rows(span.gradients, span.entries, span.size);
    Shape(span.gradients.dim).sum(rows, begin, end, 1.0F, sum);
  }

  const Span* span_;
  EntryRows<false> unweighted_;
  bool is_weighted_;
  void (*sum_)(const Span&, int32_t, int32_t, float*) = nullptr;
};

}  // namespace tbe::cpu::TBE_CPU_TARGET
