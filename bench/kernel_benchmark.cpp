// Single CPU kernels on one thread, for tuning. TBE_CPU_ISA chooses the instruction set.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <random>

#include "core/rules.h"
#include "cpu/backend.h"
#include "cpu/kernels.h"
#include "cpu/radix_sort.h"
#include "host/pages.h"

namespace tbe::cpu {
namespace {

constexpr int64_t kTableBytes = int64_t{1} << 30;
constexpr int64_t kIds = kMaxSpanEntries;
constexpr int64_t kBagLength = 16;
constexpr int kSourceBits = bit_width(kIds / kBagLength);

// A table far larger than the cache, with the state of rowwise Adagrad.
class LargeTable {
 public:
  explicit LargeTable(int dim) {
    table.dim = dim;
    table.rows = kTableBytes / (dim * int64_t{sizeof(float)});
    table.weights = fill(weights_, dim);
    table.states[0] = fill(states_, 1);
  }

  int64_t random_row() { return static_cast<int64_t>(random_() % table.rows); }

  Table table;

 private:
  RowArray fill(host::Scratch& memory, int width) const {
    auto* values = memory.get<float>(table.rows * width);
    std::fill_n(values, table.rows * width, 1.0F);
    return {reinterpret_cast<char*>(values), width * int{sizeof(float)}};
  }

  host::Scratch weights_;
  host::Scratch states_;
  std::mt19937_64 random_;
};

void pool_rows(benchmark::State& state) {
  const auto dim = static_cast<int>(state.range(0));
  LargeTable large(dim);
  std::vector<const void*> rows(kIds + kMaxRowsAhead);
  std::vector<int64_t> bounds;
  for (int64_t id = 0; id <= kIds; id += kBagLength) bounds.push_back(id);
  std::vector<float> output(kIds / kBagLength * dim);
  const RowList list = {rows.data(), nullptr, DType::kFloat32, dim,
                        large.table.weights.aligned_to(64)};
  while (state.KeepRunningBatch(kIds)) {
    state.PauseTiming();
    for (const void*& row : rows) row = large.table.weights.row(large.random_row());
    state.ResumeTiming();
    isa_in_use().kernels->pool(
        {list, bounds.data(), kIds / kBagLength, false, {output.data()}, dim, false});
  }
}

void update_rows(benchmark::State& state) {
  const auto dim = static_cast<int>(state.range(0));
  LargeTable large(dim);
  std::vector<Entry> entries(kIds);
  const std::vector<float> gradient(kIds / kBagLength * dim, 0.5F);
  const double learning_rate = 0.01;
  int64_t updates = 0;
  UpdateOptions options;
  options.rule = find_rule("exact_row_wise_adagrad").index;
  options.clock = {&learning_rate, &updates};
  const DecayFactors decay(options.global_decay, options.clock);
  const GradientRows gradients = {gradient.data(), dim, dim, kSourceBits, nullptr, true};
  while (state.KeepRunningBatch(kIds)) {
    state.PauseTiming();
    for (int64_t id = 0; id < kIds; ++id)
      entries[id] = large.random_row() << kSourceBits | id / kBagLength;
    std::sort(entries.begin(), entries.end());
    state.ResumeTiming();
    isa_in_use().kernels->update_rows({entries.data(), kIds, gradients, &large.table, 0}, options,
                                      decay);
  }
}

void sort_entries(benchmark::State& state) {
  constexpr int kRowBits = 20;
  const int64_t size = state.range(0);
  const RadixSort sort(size, bit_width(size), kRowBits);
  std::vector<Entry> result(size);
  std::vector<Entry> spare(size);
  std::vector<uint64_t> keys(size);
  std::mt19937_64 random;
  while (state.KeepRunningBatch(size)) {
    state.PauseTiming();
    for (uint64_t& key : keys) key = random() % (1U << kRowBits);
    state.ResumeTiming();
    sort.run(result.data(), spare.data(), host::Team(),
             [&](int64_t begin, int64_t end, Entry* target, auto count_key) {
               for (int64_t id = begin; id < end; ++id) {
                 target[id] = keys[id] << bit_width(size) | id;
                 count_key(keys[id]);
               }
             });
  }
}

// Times are per id.
BENCHMARK(pool_rows)->Arg(16)->Arg(36)->Arg(64)->Arg(256);
BENCHMARK(update_rows)->Arg(16)->Arg(36)->Arg(64)->Arg(256);
BENCHMARK(sort_entries)->Range(1 << 12, 1 << 21);

}  // namespace
}  // namespace tbe::cpu
