// The gradient of the per-sample weights.
#include <optional>

#include "calls.cuh"
#include "group.cuh"
#include "output_rows.cuh"
#include "warp.cuh"

namespace tbe::cuda {
namespace {

// This lane's share of the dot product of an id's row with its bag's gradient.
template <class Weight>
__device__ __forceinline__ float partial_product(const BatchView& batch, int64_t position, int rank,
                                                 const OutputGradient& gradient,
                                                 const GlobalDecay& decay, const bool* wanted) {
  constexpr int kWidth = kWidthOf<Weight>;
  if (!batch.is_in_a_bag(position)) return 0;
  const Segment& segment = batch.segment_of_id(position);
  const Table& table = batch.tables[segment.table];
  const int64_t row = table.row_of(batch.ids.indices[position]);
  if (row == kNoRow || (wanted != nullptr && !wanted[segment.feature])) return 0;

  const auto destination = batch.destination_of_id(segment, position);
  const char* source = gradient.at(destination.element);
  float product = 0;
  for (int column = rank * kWidth; column < table.dim; column += kLanesPerProduct * kWidth) {
    const int count = lesser(table.dim - column, kWidth);
    const auto weights = load_packed<kWidth, Access::kReadOnly, false>(
        table.weights.row<const Weight>(row) + column, count);
    const Vector<kWidth> values = with_type(gradient.values.dtype, [&](auto type) {
      const auto* typed = reinterpret_cast<const decltype(type)*>(source);
      return load_packed<kWidth, Access::kReadOnly, false>(typed + column, count).unpack();
    });
    product += (weights.unpack() * clip(values, gradient.limit)).sum();
  }
  const float owed = decay.active() ? decay.factor(*table.prev_iter.row<const int64_t>(row)) : 1.0F;
  return product * destination.scale * owed;
}

constexpr int kProductsPerWarp = kWarpSize / kLanesPerProduct;

// A group of kLanesPerProduct lanes per id.
template <class Weight>
__global__ void __launch_bounds__(kBlockThreads, blocks_with_registers(64))
    multiply_rows(const BatchView batch, const ReadOptions read, const OutputGradient gradient,
                  const bool* wanted, float* products) {
  const GlobalDecay decay(read.global_decay, read.clock);
  const LaneGroup group(kLanesPerProduct);
  const int64_t ids = batch.ids.indices.size;

  const int64_t position = int64_t{warp_index()} * kProductsPerWarp + group.index;
  const float product =
      group.sum(partial_product<Weight>(batch, position, group.rank, gradient, decay, wanted));
  if (group.rank == 0 && position < ids) products[position] = product;
}

}  // namespace

void sample_weight_gradient(const Stream& stream, const Batch& batch, float max_gradient,
                            const ReadOptions& read, const bool* wanted, float* gradient) {
  // Of an early grouping this needs only the repaired batch, so it does not wait for the sort.
  const EarlyGrouping* const early = EarlyGrouping::of(batch, stream);
  Scratch scratch;
  std::optional<DeviceBatch> late;
  if (early == nullptr) {
    late.emplace(batch, scratch);
    scratch.allocate(stream);
    late->send(stream, scratch);
  }
  const DeviceBatch& on_device = late ? *late : early->grouper.batch();
  BatchView view = on_device.view();
  view.ids = batch.ids;  // the lookup's own tensors may be gone
  with_type(batch.tables[0].weights.dtype, [&](auto type) {
    stream.launch(multiply_rows<decltype(type)>, batch.ids.indices.size * kLanesPerProduct, {},
                  view, read, OutputGradient(batch, on_device.output_stride(), max_gradient),
                  wanted, gradient);
  });
}

}  // namespace tbe::cuda
