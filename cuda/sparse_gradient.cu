// The sink that writes a sparse gradient.
#include "calls.cuh"
#include "device_algorithms.cuh"
#include "sink.cuh"

namespace tbe::cuda {
namespace {

using Placement = SparseGradientOptions::Placement;

// What a sorted id adds to the gradient: its row, if it is the first with that row.
struct AddedSize {
  Groups groups;
  const Placement* placements;

  TBE_INLINE GradientSize operator()(int64_t i) const {
    if (!groups.starts_run(i)) return {};
    const int32_t table = groups.table_of(groups.keys[i]);
    return {placements[table].entries_per_row, groups.tables[table].dim};
  }
};

struct Plus {
  TBE_INLINE GradientSize operator()(const GradientSize& a, const GradientSize& b) const {
    return a + b;
  }
};

// A thread per table. Its entries lie between its first key and that of the next table.
__global__ void __launch_bounds__(kBlockThreads)
    count_entries(const Groups groups, const GradientSize* ends, int64_t* counts) {
  const int64_t table = thread_index();
  if (table >= groups.table_count) return;
  const auto entries_below = [&](int64_t key) -> int64_t {
    if (groups.keys[0] >= key) return 0;
    return ends[last_not_above(groups.size, key - 1, [&](int64_t i) { return groups.keys[i]; })]
        .entries;
  };
  const int64_t end = table + 1 < groups.table_count ? groups.first_keys[table + 1] : groups.no_row;
  counts[table] = entries_below(end) - entries_below(groups.first_keys[table]);
}

struct TableGradient {
  Placement placement;
  const GradientSize* ends;
  SparseGradient result;

  __device__ __forceinline__ void expect(int64_t /*row*/) const {}

  template <class Lanes>
  __device__ __forceinline__ void fetch(int64_t /*row*/, const Lanes& /*lanes*/) const {}

  template <class Lanes>
  __device__ __forceinline__ void take(int64_t row, unsigned entry, const Lanes& lanes) const {
    if (lanes.dim == 0) return;
    const int64_t start = ends[entry].entries - placement.entries_per_row;
    float* const values = result.values + ends[entry].values - lanes.dim;
    lanes.for_each_slice([&](const auto& slice) { slice.store(values, slice.gradient()); });
    const int64_t first = placement.first_entry + row * placement.entries_between_rows;
    for (int i = lanes.group.rank; i < placement.entries_per_row; i += lanes.group.size) {
      result.entries[start + i] = first + i;
    }
  }
};

struct GradientSink {
  static constexpr int kWidestVector = kWidthOf<float>;
  static constexpr int kRegisters = 72;

  const Placement* placements;
  GradientSize* ends;  // per sorted id
  SparseGradient result;
  int width;

  // The width divides every dim, and so where each row starts among the values.
  [[nodiscard]] TBE_INLINE bool fits_registers(const Table& /*table*/, int lane_width) const {
    return width % lane_width == 0;
  }

  [[nodiscard]] __device__ __forceinline__ TableGradient for_table(const Table& /*table*/,
                                                                   int32_t index) const {
    return {placements[index], ends, result};
  }
};

struct NoPrologue {
  __device__ __forceinline__ void operator()() const {}
};

}  // namespace

void sparse_gradient(const Stream& stream, const Batch& batch, float max_gradient,
                     const SparseGradientOptions& options) {
  Scratch scratch;
  Grouper grouper(batch, scratch);
  const Groups& groups = grouper.groups();
  if (groups.size == 0) {
    if (options.entry_counts != nullptr)
      stream.fill_bytes(options.entry_counts, 0, static_cast<int64_t>(batch.tables.size()));
    options.allocate({});
    return;
  }

  GradientSink sink = {nullptr, nullptr, {}, options.width};
  scratch.upload(options.placements, &sink.placements);
  scratch.reserve(groups.size, &sink.ends);
  char* scan_storage = nullptr;
  size_t scan_bytes = 0;
  const auto find_ends = [&] {
    inclusive_scan(stream.handle(), scan_storage, scan_bytes, groups.size,
                   AddedSize{groups, sink.placements}, Plus{}, sink.ends);
  };
  find_ends();  // without storage, so it only sets the size of that
  scratch.reserve(static_cast<int64_t>(scan_bytes), &scan_storage);
  ChunkSums sums;
  sums.reserve(groups, scratch);
  scratch.allocate(stream);

  grouper.run(stream, scratch);
  find_ends();
  if (options.entry_counts != nullptr) {
    stream.launch(count_entries, groups.table_count, {}, groups, sink.ends, options.entry_counts);
  }
  const OutputGradient gradient(batch, grouper.batch().output_stride(), max_gradient);
  sum_long_runs(stream, groups, gradient, sums, NoPrologue{});
  sink.result = options.allocate(options.known_size
                                     ? *options.known_size
                                     : stream.read(sink.ends + groups.size - 1, "OptimType.NONE"));
  sink_groups(stream, batch, groups, gradient, sums, sink);
}

}  // namespace tbe::cuda
