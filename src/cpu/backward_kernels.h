// The kernels that sum each distinct row's gradient and hand it to a sink.
#pragma once

#include <new>

#include "core/row.h"
#include "core/rules.h"
#include "core/size_limits.h"
#include "cpu/lanes.h"
#include "cpu/sum_rows.h"
#include "cpu/tuning.h"
#include "host/prefetch.h"

namespace tbe::cpu::TBE_CPU_TARGET {

template <class Source, class Target>
static void pack_rows(const PackTask task) {
  const Lanes lanes{task.dim};
  const auto* source = static_cast<const Source*>(task.source.data);
  auto* target = static_cast<Target*>(task.target.data);
  const auto row_at = [&](int64_t i)
                          TBE_LAMBDA { return task.chosen == nullptr ? i : task.chosen[i]; };
  const int bytes = task.dim * int{sizeof(Source)};
  const int ahead = rows_ahead(kLinesAheadBackward, bytes);
  for (int64_t i = 0; i < task.rows; ++i) {
    host::prefetch(source + row_at(lesser(i + ahead, task.rows - 1)) * task.source_stride, bytes);
    const int64_t row = row_at(i);
    const float scale =
        task.bounds == nullptr ? 1 : mean_scale(task.bounds[row + 1] - task.bounds[row]);
    lanes.for_each_slice([&](const auto& slice) TBE_LAMBDA {
      const Floats gradient = task.factor * slice.load(source + row * task.source_stride);
      slice.store(target + i * task.dim, scale * clip(gradient, task.max_gradient));
    });
  }
}

static void pack(const PackTask& task) {
  with_type(task.source.dtype, [&](auto source) TBE_LAMBDA {
    with_type(task.target.dtype,
              [&](auto target) TBE_LAMBDA { pack_rows<decltype(source), decltype(target)>(task); });
  });
}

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

// The runs of a span, and their summed gradients.
class Runs {
 public:
  TBE_INLINE explicit Runs(const Span& span) : span_(span) {
    const int bits = span.gradients.source_bits;
    const Entry* entries = span.entries;
    int count = 0;
    Entry previous = ~Entry{0};
    // Without a branch: where runs end is what a processor cannot predict.
    for (int64_t i = 0, size = span.size; i < size; ++i) {
      const Entry row = entries[i] >> bits;
      starts_[count] = static_cast<int32_t>(i);
      rows_[count] = static_cast<int64_t>(row);
      count += row != previous ? 1 : 0;
      previous = row;
    }
    count_ = count;
    starts_[count] = static_cast<int32_t>(span.size);
    for (int i = 0; i < kMaxRowsAhead; ++i) rows_[count + i] = static_cast<int64_t>(previous);
    with_entry_rows(span.gradients, entries, span.size, [&](auto rows, auto shape) TBE_LAMBDA {
      sum_run_ = &sum_run<decltype(rows), decltype(shape)>;
    });
  }

  [[nodiscard]] TBE_INLINE int count() const { return count_; }

  // Valid up to kMaxRowsAhead past the last run.
  [[nodiscard]] TBE_INLINE int64_t row(int run) const { return rows_[run]; }

  // Sums into `room`, unless the gradient already stands somewhere and `may_change` is false.
  TBE_INLINE float* gradient(int run, float* room, bool may_change) const {
    const int32_t begin = starts_[run];
    const int32_t end = starts_[run + 1];
    if (end - begin == 1 && span_.gradients.weighted == nullptr && !may_change) {
      const EntryRows<false> rows(span_.gradients, span_.entries, span_.size);
      rows.prefetch_whole(begin);
      return const_cast<float*>(rows.row(begin));
    }
    sum_run_(span_, begin, end, room);
    return room;
  }

 private:
  template <class Rows, class Shape>
  static void sum_run(const Span& span, int32_t begin, int32_t end, float* sum) {
    const Rows rows(span.gradients, span.entries, span.size);
    Shape(span.gradients.dim).sum(rows, begin, end, 1.0F, sum);
  }

  const Span span_;
  void (*sum_run_)(const Span&, int32_t, int32_t, float*) = nullptr;
  int count_ = 0;
  int32_t starts_[kMaxSpanEntries + 1];
  int64_t rows_[kMaxSpanEntries + kMaxRowsAhead];
};

template <class Rule, class Weight>
static __attribute__((noinline)) void update_runs(const Runs& runs, const Span& span,
                                                  const UpdateOptions& options,
                                                  const DecayFactors& decay) {
  // Copies, so that the compiler knows that stores to rows leave them alone.
  const Update<Rule> update(options);
  const Table table = *span.table;
  const int32_t table_index = span.table_index;

  const int weight_bytes = table.dim * int{sizeof(Weight)};
  int row_bytes = weight_bytes;
  for_each_state<Rule>([&](auto index, auto per_element) TBE_LAMBDA {
    row_bytes += per_element ? table.dim * size_of(table.states[index].dtype) : host::kCacheLine;
  });
  const auto prefetch_row = [&](int64_t row) TBE_LAMBDA {
    host::prefetch(table.weights.row(row), weight_bytes);
    for_each_state<Rule>([&](auto index, auto per_element) TBE_LAMBDA {
      const RowArray& state = table.states[index];
      per_element ? host::prefetch(state.row(row), int64_t{table.dim} * size_of(state.dtype))
                  : host::prefetch(state.row(row));
    });
    if (update.policy.global_decay.active()) host::prefetch(table.prev_iter.row(row));
    if (table.ids.base != nullptr) host::prefetch(table.ids.row(row));
  };

  // A row's formula ends a long chain of dependent instructions (a sum, a root, a division). It is
  // applied kLag rows later, so that the processor has other work in the meantime.
  constexpr int kLag = 2;
  constexpr int kSlots = 4;
  using View = Row<Rule, Weight, Lanes>;
  using Formula = decltype(update.rule.formula(std::declval<View>()));
  struct Pending {
    Formula formula;
    float* gradient;
    float scale;
  };
  alignas(Pending) char pending[kSlots][sizeof(Pending)];
  alignas(host::kCacheLine) float sums[kSlots * kMaxDim];
  const int64_t sum_stride = round_up(table.dim, kLanes);

  const int ahead = rows_ahead(kLinesAheadBackward, row_bytes);
  const int count = runs.count();
  for (int run = 0; run < ahead; ++run) prefetch_row(runs.row(run));
  for (int run = 0; run < count + kLag; ++run) {
    if (run < count) {
      prefetch_row(runs.row(run + ahead));
      const int slot = run & (kSlots - 1);
      const Lanes lanes{table.dim, runs.gradient(run, sums + slot * sum_stride,
                                                 update.policy.changes_gradient())};
      View row(update.policy, table, table_index, runs.row(run), lanes);
      const float scale = row.begin(decay);
      new (pending[slot]) Pending{update.rule.formula(row), lanes.summed_gradient, scale};
    }
    if (run >= kLag) {
      const Pending due =
          *std::launder(reinterpret_cast<Pending*>(pending[(run - kLag) & (kSlots - 1)]));
      const Lanes lanes{table.dim, due.gradient};
      View(update.policy, table, table_index, runs.row(run - kLag), lanes, due.scale)
          .update(due.formula);
    }
  }
}

static void update_rows(const Span& span, const UpdateOptions& options, const DecayFactors& decay) {
  const Runs runs(span);
  UpdateRules::visit(options.rule, [&](auto rule) TBE_LAMBDA {
    with_type(span.table->weights.dtype, [&](auto type) TBE_LAMBDA {
      update_runs<typename decltype(rule)::Type, decltype(type)>(runs, span, options, decay);
    });
  });
}

static void write_gradients(const Span& span, const SparseTarget& target) {
  const Runs runs(span);
  const auto placement = target.placement;
  const int dim = span.table->dim;
  float* values = target.first.values;
  int64_t* indices = target.first.entries;
  for (int run = 0; run < runs.count(); ++run, values += dim) {
    const float* gradient = runs.gradient(run, values, false);
    if (gradient != values) convert_row(values, gradient, dim);
    const int64_t first = placement.first_entry + runs.row(run) * placement.entries_between_rows;
    for (int entry = 0; entry < placement.entries_per_row; ++entry) *indices++ = first + entry;
  }
}

}  // namespace tbe::cpu::TBE_CPU_TARGET
