#include "cpu/backward.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/errors.h"
#include "cpu/table_gradient.h"
#include "cpu/tuning.h"
#include "host/checked_batch.h"

namespace tbe::cpu {
namespace {

struct Workspace {
  host::Scratch offsets;
  host::Scratch entries;
  host::Scratch weighted;
  std::vector<TableGradient::Workspace> workers;
};

Workspace& workspace() {
  thread_local Workspace space;
  return space;
}

// The gradients of a batch's trainable tables, and which threads work on which. A table is best
// left to one thread, whose cache then holds its ids and gradient rows. Only tables that would
// keep the other threads waiting are shared among all.
class Schedule {
 public:
  Schedule(const Kernels& kernels, const Batch& batch, float max_gradient, Runtime& runtime)
      : space_(workspace()), batch_(batch, space_.offsets), team_(batch_.team(runtime)) {
    collect_tables(kernels, batch, max_gradient);
    choose_shared_tables();
    entries_ = space_.entries.get<Entry>(batch.ids.indices.size);
    if (batch.ids.sample_weights != nullptr) {
      weighted_ = space_.weighted.get<WeightedSource>(batch.ids.indices.size);
    }
    space_.workers.resize(std::max<size_t>(space_.workers.size(), team_.size()));
    const size_t solo_workers = std::min<size_t>(team_.size(), order_.size() - shared_);
    for (size_t rank = 0; rank < order_.size(); ++rank) {
      for (size_t worker = 0; worker < (rank < shared_ ? 1 : solo_workers); ++worker) {
        gradients_[order_[rank]].reserve(space_.workers[worker]);
      }
    }
  }

  // In the order of the tables.
  [[nodiscard]] const std::vector<TableGradient>& gradients() const { return gradients_; }

  // Calls body(index in gradients(), team, workspace) for each table.
  template <class Body>
  void for_each_table(Body&& body) {
    for (size_t rank = 0; rank < shared_; ++rank) body(order_[rank], team_, space_.workers[0]);
    team_.for_each(static_cast<int64_t>(order_.size() - shared_), [&](int64_t task, int worker) {
      body(order_[shared_ + task], host::Team(), space_.workers[worker]);
    });
  }

  void group(size_t index, const host::Team& team, TableGradient::Workspace& workspace) {
    const int64_t first = first_entries_[index];
    gradients_[index].group(entries_ + first, weighted_ == nullptr ? nullptr : weighted_ + first,
                            team, workspace);
  }

 private:
  void collect_tables(const Kernels& kernels, const Batch& batch, float max_gradient) {
    segments_.reserve(batch.segments.size());
    for (const Segment& segment : batch.segments) {
      const Table& table = batch.tables[segment.table];
      const bool has_ids = batch_.offsets[segment.first_bag] < batch_.offsets[segment.end_bag];
      if (table.trainable && table.rows > 0 && has_ids) segments_.push_back(&segment);
    }
    std::sort(segments_.begin(), segments_.end(), [](const Segment* a, const Segment* b) {
      return std::pair(a->table, a) < std::pair(b->table, b);
    });
    gradients_.reserve(batch.tables.size());
    first_entries_.reserve(batch.tables.size());
    int64_t entries = 0;
    for (size_t begin = 0, end = 0; begin < segments_.size(); begin = end) {
      while (end < segments_.size() && segments_[end]->table == segments_[begin]->table) ++end;
      gradients_.emplace_back(kernels, batch_, &segments_[begin], end - begin, max_gradient);
      first_entries_.push_back(entries);
      entries += gradients_.back().ids();
    }
  }

  // Shares the dearest tables, for as long as that shortens the estimated time.
  void choose_shared_tables() {
    order_.resize(gradients_.size());
    std::iota(order_.begin(), order_.end(), 0);
    if (team_.size() == 1) return;
    // Of equal tables the last comes first: the rows that forward read last may still be cached.
    std::sort(order_.begin(), order_.end(), [&](size_t a, size_t b) {
      return std::pair(gradients_[a].cost(), a) > std::pair(gradients_[b].cost(), b);
    });
    std::vector<int64_t> loads(team_.size());
    int64_t shared_time = 0;
    int64_t best_time = std::numeric_limits<int64_t>::max();
    // With many tables left over, the threads even out by themselves.
    const size_t most = std::min(order_.size(), 2 * loads.size());
    for (size_t shared = 0; shared <= most; ++shared) {
      std::fill(loads.begin(), loads.end(), 0);
      for (size_t rank = shared; rank < order_.size(); ++rank) {
        std::pop_heap(loads.begin(), loads.end(), std::greater<>());
        loads.back() += gradients_[order_[rank]].cost();
        std::push_heap(loads.begin(), loads.end(), std::greater<>());
      }
      const int64_t time = shared_time + *std::max_element(loads.begin(), loads.end());
      if (time < best_time) {
        best_time = time;
        shared_ = shared;
      }
      if (shared == most) break;
      const int64_t share = gradients_[order_[shared]].cost() / team_.size();
      shared_time += share + share / kSharingLossDivisor + kSharingCost;
      if (shared_time >= best_time) break;
    }
  }

  Workspace& space_;
  const host::CheckedBatch batch_;
  const host::Team team_;
  std::vector<const Segment*> segments_;  // by table
  std::vector<TableGradient> gradients_;
  std::vector<int64_t> first_entries_;
  std::vector<size_t> order_;  // the shared tables come first
  size_t shared_ = 0;
  Entry* entries_ = nullptr;
  WeightedSource* weighted_ = nullptr;
};

}  // namespace

void update(const Kernels& kernels, const Batch& batch, float max_gradient,
            const UpdateOptions& options, Runtime& runtime) {
  Schedule schedule(kernels, batch, max_gradient, runtime);
  const DecayFactors decay(options.global_decay, options.clock);
  const TableGradient::Sink sink = [&](size_t /*part*/, const Span& span) {
    kernels.update_rows(span, options, decay);
  };
  schedule.for_each_table([&](size_t index, const host::Team& team, auto& workspace) {
    schedule.group(index, team, workspace);
    schedule.gradients()[index].reduce(team, workspace, sink);
  });
  __atomic_add_fetch(options.clock.updates, 1, __ATOMIC_RELAXED);  // other threads may train too
}

void sparse_gradient(const Kernels& kernels, const Batch& batch, float max_gradient,
                     const SparseGradientOptions& options, Runtime& runtime) {
  Schedule schedule(kernels, batch, max_gradient, runtime);
  const auto& gradients = schedule.gradients();

  // For each part of each table: its size, and then where it starts.
  std::vector<std::vector<GradientSize>> starts(gradients.size());
  schedule.for_each_table([&](size_t index, const host::Team& team, auto& workspace) {
    schedule.group(index, team, workspace);
    const TableGradient& gradient = gradients[index];
    const int64_t per_row = options.placements[gradient.table_index()].entries_per_row;
    starts[index].resize(gradient.parts().size());
    team.for_each(static_cast<int64_t>(gradient.parts().size()), [&](int64_t part, int) {
      const int64_t rows = gradient.distinct_rows(gradient.parts()[part]);
      starts[index][part] = {rows * per_row, rows * gradient.table().dim};
    });
  });

  std::vector<int64_t> counts(batch.tables.size());
  GradientSize total;
  for (size_t index = 0; index < gradients.size(); ++index) {
    for (GradientSize& part : starts[index]) {
      counts[gradients[index].table_index()] += part.entries;
      part = std::exchange(total, total + part);
    }
  }
  if (options.entry_counts != nullptr)
    std::copy(counts.begin(), counts.end(), options.entry_counts);

  const GradientSize expected = options.known_size.value_or(total);
  require(expected.entries == total.entries && expected.values == total.values, "the gradient has ",
          total.entries, " rows, but ", expected.entries, " were expected");
  const SparseGradient result = options.allocate(total);
  schedule.for_each_table([&](size_t index, const host::Team& team, auto& workspace) {
    const auto& placement = options.placements[gradients[index].table_index()];
    gradients[index].reduce(team, workspace, [&](size_t part, const Span& span) {
      const GradientSize start = starts[index][part];
      kernels.write_gradients(
          span, {placement, {result.entries + start.entries, result.values + start.values}});
    });
  });
}

}  // namespace tbe::cpu
