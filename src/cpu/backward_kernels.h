// The kernels that pack a gradient, and those that hand each distinct row's sum to a sink.
#pragma once

#include <new>

#include "core/row.h"
#include "core/rules.h"
#include "core/size_limits.h"
#include "cpu/lanes.h"
#include "cpu/runs.h"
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

// Asks for all that an update reads of a row. kVectors is as for LanesOf.
template <class Rule, class Weight, int kVectors>
class RowPrefetcher {
 public:
  TBE_INLINE RowPrefetcher(const Table& table, bool decays)
      : table_(table), decays_(decays), is_aligned_(table.weights.aligned_to(host::kCacheLine)) {
    int bytes = table.dim * int{sizeof(Weight)};
    for_each_state<Rule>([&](auto index, auto per_element) TBE_LAMBDA {
      bytes += per_element ? table.dim * size_of(table.states[index].dtype) : host::kCacheLine;
      is_aligned_ &= !per_element || table.states[index].aligned_to(host::kCacheLine);
    });
    ahead_ = rows_ahead(kLinesAheadBackward, bytes);
  }

  [[nodiscard]] TBE_INLINE int ahead() const { return ahead_; }

  TBE_INLINE void from_memory(int64_t row) const {
    elements<host::CacheLevel::kSecond>(row);
    for_each_state<Rule>([&](auto index, auto per_element) TBE_LAMBDA {
      if constexpr (!per_element) host::prefetch(table_.states[index].row(row));
    });
    if (decays_) host::prefetch(table_.prev_iter.row(row));
    if (table_.ids.base != nullptr) host::prefetch(table_.ids.row(row));
  }

  // Shortly before its use. Otherwise each line would hold up the arithmetic that is to hide the
  // wait for later rows. It pays only where it is unrolled.
  TBE_INLINE void into_first_level(int64_t row) const { elements<host::CacheLevel::kFirst>(row); }

 private:
  template <host::CacheLevel kLevel>
  TBE_INLINE void elements(int64_t row) const {
    const auto fetch = [&](const auto* values) TBE_LAMBDA {
      if constexpr (kVectors > 0) {
        host::prefetch_bytes<kVectors * kLanes* int{sizeof(*values)}, kLevel>(values, is_aligned_);
      } else {
        host::prefetch<kLevel>(values, table_.dim * int64_t{sizeof(*values)});
      }
    };
    fetch(table_.weights.row<Weight>(row));
    for_each_state<Rule>([&](auto index, auto per_element) TBE_LAMBDA {
      if constexpr (per_element) with_state_row(table_.states[index], row, fetch);
    });
  }

  const Table& table_;
  bool decays_;
  bool is_aligned_;
  int ahead_ = 0;
};

// Rows of a few whole vectors, under the usual options, have kernels of their own. With their
// loops unrolled and the rare branches gone, a processor can work on more rows at once.
TBE_INLINE bool has_usual_options(const Table& table, const UpdateOptions& options) {
  bool is_usual = options.max_norm == 0 && options.non_finite_rows == nullptr;
  for (const RowArray& state : table.states) is_usual &= state.dtype == DType::kFloat32;
  return is_usual;
}

template <class Rule, class Weight, int kVectors>
static __attribute__((noinline)) void update_runs(const Runs& runs, const RunSums sums,
                                                  const Span& span, const UpdateOptions& options,
                                                  const DecayFactors& decay) {
  // Copies, so that the compiler knows that stores to rows leave them alone.
  Update<Rule> update(options);
  Table table = *span.table;
  const int32_t table_index = span.table_index;
  if constexpr (kVectors > 0) {  // These change nothing, but the compiler then knows them.
    table.dim = kVectors * kLanes;
    update.policy.max_norm = 0;
    for (RowArray& state : table.states) state.dtype = DType::kFloat32;
  }
  int64_t* const non_finite_rows = kVectors > 0 ? nullptr : options.non_finite_rows;
  const RowPrefetcher<Rule, Weight, kVectors> prefetcher(table,
                                                         update.policy.global_decay.active());

  // A row's formula ends a long chain of dependent instructions (a sum, a root, a division). It is
  // applied kLag rows later, so that the processor has other work in the meantime. What waits has
  // an array each: one load of several fields would stall until all their stores are complete.
  constexpr int kLag = 3;
  constexpr int kSlots = 4;
  using RowLanes = LanesOf<kVectors>;
  using View = Row<Rule, Weight, RowLanes>;
  using Formula = decltype(update.rule.formula(std::declval<View>()));
  alignas(Formula) char formulas[kSlots][sizeof(Formula)];
  float* gradients[kSlots] = {};
  float scales[kSlots] = {};
  alignas(
      host::kCacheLine) float rooms[kSlots * (kVectors > 0 ? int64_t{kVectors} * kLanes : kMaxDim)];
  const int64_t room_stride = round_up(table.dim, kLanes);

  const int count = runs.count();
  for (int run = 0; run < prefetcher.ahead(); ++run) prefetcher.from_memory(runs.row(run));
  for (int run = 0; run < count + kLag; ++run) {
    if (run < count) {
      prefetcher.from_memory(runs.row(run + prefetcher.ahead()));
      if constexpr (kVectors > 0) prefetcher.into_first_level(runs.row(run + 1));
      const int slot = run & (kSlots - 1);
      gradients[slot] = sums.of<kVectors>(runs, run, rooms + slot * room_stride,
                                          update.policy.changes_gradient());
      const RowLanes lanes{table.dim, gradients[slot]};
      View row(update.policy, table, table_index, runs.row(run), lanes);
      if (non_finite_rows == nullptr || row.has_finite_gradient()) {
        scales[slot] = row.begin(decay);
        new (formulas[slot]) Formula(update.rule.formula(row));
      } else {
        gradients[slot] = nullptr;
        __atomic_add_fetch(non_finite_rows, 1, __ATOMIC_RELAXED);
      }
    }
    if (run >= kLag) {
      const int slot = (run - kLag) & (kSlots - 1);
      if (non_finite_rows != nullptr && gradients[slot] == nullptr) continue;
      const Formula formula = *std::launder(reinterpret_cast<Formula*>(formulas[slot]));
      const RowLanes lanes{table.dim, gradients[slot]};
      View(update.policy, table, table_index, runs.row(run - kLag), lanes, scales[slot])
          .update(formula);
    }
  }
}

static void update_rows(const Span& span, const UpdateOptions& options, const DecayFactors& decay) {
  const Runs runs(span);
  const RunSums sums(span);
  const Table& table = *span.table;
  UpdateRules::visit(options.rule, [&](auto rule) TBE_LAMBDA {
    with_type(table.weights.dtype, [&](auto type) TBE_LAMBDA {
      with_vector_count(has_usual_options(table, options) ? table.dim : 0,
                        [&](auto vectors) TBE_LAMBDA {
                          update_runs<typename decltype(rule)::Type, decltype(type), vectors>(
                              runs, sums, span, options, decay);
                        });
    });
  });
}

static void write_gradients(const Span& span, const SparseTarget& target) {
  const Runs runs(span);
  const RunSums sums(span);
  const auto placement = target.placement;
  const int dim = span.table->dim;
  float* values = target.first.values;
  int64_t* indices = target.first.entries;
  for (int run = 0; run < runs.count(); ++run, values += dim) {
    const float* gradient = sums.of<0>(runs, run, values, false);
    if (gradient != values) convert_row(values, gradient, dim);
    const int64_t first = placement.first_entry + runs.row(run) * placement.entries_between_rows;
    for (int entry = 0; entry < placement.entries_per_row; ++entry) *indices++ = first + entry;
  }
}

}  // namespace tbe::cpu::TBE_CPU_TARGET
