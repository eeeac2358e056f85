// A task is some bags of one segment. Its ids are first resolved to row addresses and scales, so
// that the kernels know nothing of index types, padding, bad input or global decay.
#include "cpu/forward.h"

#include <algorithm>

#include "core/faults.h"
#include "core/size_limits.h"
#include "cpu/served_rows.h"
#include "cpu/tuning.h"
#include "host/checked_batch.h"
#include "host/prefetch.h"
#include "serving/checksums.h"

namespace tbe::cpu {
namespace {

alignas(64) const float kZeroRow[kMaxDim] = {};

struct Task {
  const Segment* segment;
  int64_t first_bag;  // unused in a sequence, which is cut between ids
  int64_t end_bag;
  int64_t first_id;
  int64_t end_id;

  [[nodiscard]] int64_t ids() const { return end_id - first_id; }
};

std::vector<Task> split_into_tasks(const BatchView& batch, int64_t items_per_task) {
  std::vector<Task> tasks;
  tasks.reserve(batch.segment_count);
  const int64_t* offsets = batch.offsets;
  for (const Segment* segment = batch.segments; segment != batch.segments + batch.segment_count;
       ++segment) {
    if (batch.ids.pooling == Pooling::kSequence) {
      const int64_t end = offsets[segment->end_bag];
      for (int64_t id = offsets[segment->first_bag]; id < end; id += items_per_task) {
        tasks.push_back({segment, 0, 0, id, std::min(id + items_per_task, end)});
      }
      continue;
    }
    for (int64_t bag = segment->first_bag; bag < segment->end_bag;) {
      const auto items = [&](int64_t bags) { return offsets[bag + bags] - offsets[bag] + bags; };
      const int64_t most = std::min(segment->end_bag - bag, items_per_task);
      const int64_t end =
          bag + std::max<int64_t>(last_not_above(most + 1, items_per_task, items), 1);
      tasks.push_back({segment, bag, end, offsets[bag], offsets[end]});
      bag = end;
    }
  }
  return tasks;
}

// One worker's means to turn ids into a RowList.
class Resolver {
 public:
  RowList resolve(const BatchView& batch, const Task& task, const DecayFactors& decay,
                  const ServedTables* served) {
    const Table& table = batch.tables[task.segment->table];
    const int64_t count = task.ids();
    auto* rows = rows_.get<const void*>(count + kMaxRowsAhead);
    std::fill_n(rows + count, kMaxRowsAhead, kZeroRow);
    const float* weights = batch.ids.sample_weights;
    RowList list = {rows,
                    weights == nullptr ? nullptr : weights + task.first_id,
                    table.weights.dtype,
                    table.dim,
                    table.weights.aligned_to(64),
                    table.weights.code_bits};
    batch.ids.indices.visit([&](const auto* all) {
      const auto* indices = all + task.first_id;
      host::prefetch(indices, count * int64_t{sizeof(*indices)});
      bool is_plain = true;
      if (served == nullptr) {
        is_plain = find_rows(table, indices, count, rows);
      } else {
        const auto found =
            finder_.find(*served, task.segment->table, table,
                         {indices, count, batch.ids.indices.is_64_bit}, kZeroRow, rows);
        is_plain = found.has_all_rows;
        saw_bad_index_ |= found.saw_bad_index;
      }
      if (decay.active() || (!is_plain && (weights != nullptr || scales_padding_))) {
        list.scales = find_scales(table, indices, count, list, decay);
      }
    });
    return list;
  }

  // Starts a call. With `scales_padding`, an id without a row always has a scale, of 0.
  void reset(bool scales_padding) {
    scales_padding_ = scales_padding;
    saw_bad_index_ = false;
  }

  [[nodiscard]] bool saw_bad_index() const { return saw_bad_index_; }

 private:
  // Returns whether every index was inside the table.
  template <class Index>
  bool find_rows(const Table table, const Index* indices, int64_t count, const void** rows) {
    bool is_plain = true;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t index = indices[i];
      if (__builtin_expect(table.contains(index), true)) {
        rows[i] = table.weights.row(index);
        continue;
      }
      is_plain = false;
      saw_bad_index_ |= table.is_bad(index);
      rows[i] = table.row_of(index) == kNoRow ? kZeroRow : table.weights.row<const float>(0);
    }
    return is_plain;
  }

  template <class Index>
  const float* find_scales(const Table table, const Index* indices, int64_t count,
                           const RowList& list, const DecayFactors& decay) {
    auto* scales = scales_.get<float>(count);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = table.row_of(indices[i]);
      float scale = list.scales == nullptr ? 1.0F : list.scales[i];
      if (decay.active()) {
        const int64_t later = indices[std::min(i + kMaxRowsAhead, count - 1)];
        if (table.contains(later)) host::prefetch(table.prev_iter.row(later));
        if (row != kNoRow) scale *= decay.factor(*table.prev_iter.row<int64_t>(row));
      }
      scales[i] = list.rows[i] == kZeroRow ? 0 : scale;
    }
    return scales;
  }

  alignas(64) host::Scratch rows_;
  host::Scratch scales_;
  ServedRowFinder finder_;
  bool scales_padding_ = false;
  bool saw_bad_index_ = false;
};

struct Workspace {
  host::Scratch offsets;
  std::vector<Resolver> resolvers;
};

Workspace& workspace() {
  thread_local Workspace space;
  return space;
}

// Calls body(task, bags) for every task, and returns whether an index was bad.
template <class Body>
bool for_each_task(const host::CheckedBatch& batch, const ServedTables* served,
                   const ReadOptions& read, bool scales_padding, Runtime& runtime, Body&& body) {
  const host::Team team = batch.team(runtime);
  const int64_t share = (batch.ids.indices.size + batch.ids.bags()) / team.size();
  const auto tasks = split_into_tasks(batch, std::clamp<int64_t>(share, 1, host::kLookupTaskItems));
  const DecayFactors decay(read.global_decay, read.clock);
  auto& resolvers = workspace().resolvers;
  resolvers.resize(std::max<size_t>(resolvers.size(), team.size()));
  for (Resolver& resolver : resolvers) resolver.reset(scales_padding);

  const bool is_sequence = batch.ids.pooling == Pooling::kSequence;
  team.for_each(static_cast<int64_t>(tasks.size()), [&](int64_t index, int worker) {
    const Task& task = tasks[index];
    const Segment& segment = *task.segment;
    const int64_t first_output =
        is_sequence ? segment.output_of_id(task.first_id) : segment.output_of_bag(task.first_bag);
    body(task, PoolTask{resolvers[worker].resolve(batch, task, decay, served),
                        is_sequence ? nullptr : batch.offsets + task.first_bag,
                        is_sequence ? task.ids() : task.end_bag - task.first_bag,
                        batch.ids.pooling == Pooling::kMean,
                        {batch.output.at(first_output), batch.output.dtype},
                        segment.output_stride,
                        false});
  });
  return std::any_of(resolvers.begin(), resolvers.end(),
                     [](const Resolver& resolver) { return resolver.saw_bad_index(); });
}

// Zeroes the results of the ids before the first bag and after the last.
void clear_outside_bags(const BatchView& batch, void* results, int64_t bytes_per_id) {
  auto* bytes = static_cast<char*>(results);
  std::fill(bytes, bytes + batch.offsets[0] * bytes_per_id, 0);
  std::fill(bytes + batch.offsets[batch.ids.bags()] * bytes_per_id,
            bytes + batch.ids.indices.size * bytes_per_id, 0);
}

}  // namespace

void lookup(const Kernels& kernels, const Batch& batch, const ReadOptions& read,
            const BoundsCheck& check, Runtime& runtime) {
  const host::CheckedBatch checked(batch, workspace().offsets);
  const bool is_large = batch.output_bytes() >= kMinStreamedOutputBytes;
  const bool saw_bad_index = for_each_task(
      checked, batch.served, read, false, runtime, [&](const Task& /*task*/, PoolTask bags) {
        bags.bypass_cache = is_large && bags.writes_whole_lines();
        kernels.pool(bags);
      });
  if (batch.ids.pooling == Pooling::kSequence) {
    clear_outside_bags(checked, batch.output.data,
                       int64_t{batch.tables[0].dim} * size_of(batch.output.dtype));
  }
  if (batch.served != nullptr && batch.served->checker != nullptr) {
    batch.served->checker->throw_if_damaged();
  }
  if (!saw_bad_index && !checked.has_bad_offsets) return;
  const Faults faults = checked.find_faults(check.mode);
  if (faults.count > 0 && __atomic_fetch_add(check.counter, faults.count, __ATOMIC_RELAXED) == 0) {
    runtime.warn(warning_about(faults.first));
  }
}

void sample_weight_gradient(const Kernels& kernels, const Batch& batch, float max_gradient,
                            const ReadOptions& read, const bool* wanted, float* gradient,
                            Runtime& runtime) {
  const host::CheckedBatch checked(batch, workspace().offsets);
  for_each_task(checked, nullptr, read, true, runtime, [&](const Task& task, const PoolTask& bags) {
    if (wanted == nullptr || wanted[task.segment->feature]) {
      kernels.dot({bags, max_gradient, gradient + task.first_id});
    } else {
      std::fill_n(gradient + task.first_id, task.ids(), 0.0F);
    }
  });
  clear_outside_bags(checked, gradient, sizeof(float));
}

}  // namespace tbe::cpu
