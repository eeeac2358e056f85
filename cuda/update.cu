// The sink that applies an update rule in place.
#include <optional>

#include "calls.cuh"
#include "core/row.h"
#include "core/rules.h"
#include "sink.cuh"

namespace tbe::cuda {
namespace {

template <class Rule, class Weight>
struct TableUpdate {
  Update<Rule> update;
  const Table& table;
  int32_t table_index;
  int64_t* non_finite_rows;

  __device__ __forceinline__ void expect(int64_t row) const {
    if (update.policy.global_decay.active()) cuda::prefetch(table.prev_iter.row(row));
    if (table.ids.base != nullptr) cuda::prefetch(table.ids.row(row));
  }

  template <class Lanes>
  __device__ __forceinline__ void fetch(int64_t row, const Lanes& lanes) const {
    lanes.fetch_elements(0, table.weights.row<const Weight>(row));
    for_each_state<Rule>([&](auto index, auto per_element) {
      with_state_row(table.states[index], row, [&](const auto* state) {
        if constexpr (per_element) {
          lanes.fetch_elements(index + 1, state);
        } else {
          lanes.fetch_state(index + 1, state);
        }
      });
    });
  }

  template <class Lanes>
  __device__ __forceinline__ void take(int64_t row, unsigned /*entry*/, Lanes& lanes) const {
    Row<Rule, Weight, Lanes> view(update.policy, table, table_index, row, lanes);
    if constexpr (std::is_same_v<Lanes, StagedLanes>) {
      if (non_finite_rows != nullptr) leave_out_unless(view.has_finite_gradient(), lanes);
    }
    view.begin(update.policy.global_decay);
    view.update(update.rule.formula(view));
  }

  // The lanes must still take part in the warp's shuffles, so they go on as lanes without a row.
  __device__ __forceinline__ void leave_out_unless(bool is_finite, StagedLanes& lanes) const {
    if (is_finite) return;
    if (lanes.group.rank == 0) {
      atomicAdd(reinterpret_cast<unsigned long long*>(non_finite_rows), 1ULL);
    }
    lanes.dim = 0;
  }
};

template <class Rule, class Weight>
struct RuleSink {
  // A lane moves 16 bytes of the widest thing that a row has per element.
  static constexpr int kWidestVector =
      has_per_element_state<Rule>() ? kWidthOf<float> : kWidthOf<Weight>;

  static constexpr int kRegisters = has_per_element_state<Rule>() ? 96 : 72;

  const Update<Rule>* update;
  int64_t* non_finite_rows;  // Only the staged kernel tests for those, so the others stay short.

  [[nodiscard]] TBE_INLINE bool fits_registers(const Table& table, int width) const {
    bool fits =
        non_finite_rows == nullptr && has_whole_vectors<Weight>(table.weights, table.dim, width);
    for_each_state<Rule>([&](auto index, auto per_element) {
      const RowArray& state = table.states[index];
      fits &= state.dtype == DType::kFloat32 &&
              (!per_element || has_whole_vectors<float>(state, table.dim, width));
    });
    return fits;
  }

  [[nodiscard]] __device__ __forceinline__ TableUpdate<Rule, Weight> for_table(
      const Table& table, int32_t index) const {
    return {*update, table, index, non_finite_rows};
  }
};

// Works out the constants of the step. One thread alone reads and advances the clock, so that no
// block can see the wrong step.
struct BeginStep {
  UpdateOptions options;
  char* update;       // the Update of the options' rule
  FaultTally* tally;  // if there is one, a batch with a fault does not count

  __device__ __forceinline__ void operator()() const {
    UpdateRules::visit(options.rule, [&](auto tag) {
      using Rule = typename decltype(tag)::Type;
      *reinterpret_cast<Update<Rule>*>(update) = Update<Rule>(options);
    });
    if (!has_faults(tally)) ++*options.clock.updates;
  }
};

}  // namespace

void update(const Stream& stream, const Batch& batch, float max_gradient,
            const UpdateOptions& options) {
  // Whatever can run out of memory comes before the first write.
  Scratch scratch;
  EarlyGrouping* const early = EarlyGrouping::of(batch, stream);
  std::optional<Grouper> late;
  Grouper& grouper = early != nullptr ? early->grouper : late.emplace(batch, scratch);
  ChunkSums sums;
  sums.reserve(grouper.groups(), scratch);
  BeginStep begin_step = {options, nullptr, nullptr};
  if (options.skips_bad_batch && early != nullptr) {
    begin_step.tally = early->tally;
  } else if (options.skips_bad_batch && grouper.groups().size > 0) {
    scratch.upload(std::vector<FaultTally>(1), &begin_step.tally);
  }
  UpdateRules::visit(options.rule, [&](auto tag) {
    scratch.reserve(sizeof(Update<typename decltype(tag)::Type>), &begin_step.update);
  });
  scratch.allocate(stream);

  early != nullptr ? early->sorting.join() : grouper.run(stream, scratch, begin_step.tally);
  const OutputGradient gradient(batch, grouper.batch().output_stride(), max_gradient);
  sum_long_runs(stream, grouper.groups(), gradient, sums, begin_step);
  UpdateRules::visit(options.rule, [&](auto tag) {
    using Rule = typename decltype(tag)::Type;
    with_type(batch.tables[0].weights.dtype, [&](auto type) {
      sink_groups(
          stream, batch, grouper.groups(), gradient, sums,
          RuleSink<Rule, decltype(type)>{reinterpret_cast<const Update<Rule>*>(begin_step.update),
                                         options.non_finite_rows},
          begin_step.tally);
    });
  });
}

}  // namespace tbe::cuda
