// The sink that writes a sparse gradient.
#include "calls.cuh"
#include "device_algorithms.cuh"
#include "sink.cuh"

namespace tbe::cuda {
namespace {

using Placement = SparseGradientOptions::Placement;

// How many of the gradient's entries an id adds: those of its row, if it is the first with it.
struct NewEntries {
  Groups groups;
  const Placement* placements;

  TBE_INLINE int64_t operator()(int64_t i) const {
    return groups.starts_run(i) ? placements[groups.table_of(groups.keys[i])].entries_per_row : 0;
  }
};

struct Plus {
  TBE_INLINE int64_t operator()(int64_t a, int64_t b) const { return a + b; }
};

struct TableGradient {
  Placement placement;
  const int64_t* entry_ends;
  SparseGradient result;
  int width;

  __device__ __forceinline__ void expect(int64_t /*row*/) const {}

  template <class Lanes>
  __device__ __forceinline__ void fetch(int64_t /*row*/, const Lanes& /*lanes*/) const {}

  template <class Lanes>
  __device__ __forceinline__ void take(int64_t row, unsigned entry, const Lanes& lanes) const {
    if (lanes.dim == 0) return;
    const int64_t start = entry_ends[entry] - placement.entries_per_row;
    lanes.for_each_slice(
        [&](const auto& slice) { slice.store(result.values + start * width, slice.gradient()); });
    const int64_t first = placement.first_entry + row * placement.entries_between_rows;
    for (int i = lanes.group.rank; i < placement.entries_per_row; i += lanes.group.size) {
      result.indices[start + i] = first + i;
    }
  }
};

struct GradientSink {
  static constexpr int kWidestVector = kWidthOf<float>;
  static constexpr int kRegisters = 72;

  const Placement* placements;
  int64_t* entry_ends;  // per sorted id
  SparseGradient result;
  int width;

  // The width divides every dim, and so where each row starts among the values.
  [[nodiscard]] TBE_INLINE bool fits_registers(const Table& /*table*/, int lane_width) const {
    return width % lane_width == 0;
  }

  [[nodiscard]] __device__ __forceinline__ TableGradient for_table(const Table& /*table*/,
                                                                   int32_t index) const {
    return {placements[index], entry_ends, result, width};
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
    options.allocate(0);
    return;
  }

  std::vector<Placement> placements;
  placements.reserve(batch.tables.size());
  for (const Table& table : batch.tables) {
    placements.push_back(table.trainable ? options.placement(table) : Placement{});
  }
  GradientSink sink = {nullptr, nullptr, {}, options.width};
  scratch.upload(placements, &sink.placements);
  scratch.reserve(groups.size, &sink.entry_ends);
  char* scan_storage = nullptr;
  size_t scan_bytes = 0;
  const auto find_entry_ends = [&] {
    inclusive_scan(stream.handle(), scan_storage, scan_bytes, groups.size,
                   NewEntries{groups, sink.placements}, Plus{}, sink.entry_ends);
  };
  find_entry_ends();  // without storage, so it only sets the size of that
  scratch.reserve(static_cast<int64_t>(scan_bytes), &scan_storage);
  ChunkSums sums;
  sums.reserve(groups, scratch);
  scratch.allocate(stream);

  grouper.run(stream, scratch);
  find_entry_ends();
  const OutputGradient gradient(batch, grouper.batch().output_stride(), max_gradient);
  sum_long_runs(stream, groups, gradient, sums, NoPrologue{});
  sink.result = options.allocate(stream.read(sink.entry_ends + groups.size - 1, "OptimType.NONE"));
  sink_groups(stream, batch, groups, gradient, sums, sink);
}

}  // namespace tbe::cuda
