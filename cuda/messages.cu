// Packs and unpacks the messages between ranks: one launch for a message, whatever it holds.
#include "calls.cuh"
#include "device_batch.cuh"
#include "work_list.cuh"

namespace tbe::cuda {
namespace {

constexpr int kColumnsPerThread = 4;
constexpr int kWordsPerWarp = kValuesPerLane * kWarpSize;

// A warp per kWordsPerWarp words.
__global__ void __launch_bounds__(kBlockThreads) copy_word_ranges(const WorkList<WordCopy> list) {
  int64_t unit = warp_index();
  if (unit >= list.units) return;
  const WordCopy copy = list.find(unit);
  const int64_t end = lesser((unit + 1) * kWordsPerWarp, copy.count);
  for (int64_t i = unit * kWordsPerWarp + lane_index(); i < end; i += kWarpSize) copy.copy(i);
}

__device__ __forceinline__ float read(const void* row, DType dtype, int column) {
  return with_type(
      dtype, [&](auto type) { return to_float(static_cast<const decltype(type)*>(row)[column]); });
}

__device__ __forceinline__ void write(void* row, DType dtype, int column, float value) {
  with_type(dtype, [&](auto type) {
    static_cast<decltype(type)*>(row)[column] = from_float<decltype(type)>(value);
  });
}

// Neighbouring threads share a row, and take its columns in turn.
struct RowThreads {
  int bits;

  // So that each thread has about kColumnsPerThread of the widest row.
  explicit RowThreads(const std::vector<OutputSlice>& slices) {
    int widest = 1;
    for (const OutputSlice& slice : slices) widest = greater(widest, slice.width);
    bits = bit_width(lesser(divide_up(widest, kColumnsPerThread), kWarpSize) - 1);
  }

  [[nodiscard]] TBE_INLINE int size() const { return 1 << bits; }
  [[nodiscard]] __device__ __forceinline__ int64_t row() const { return thread_index() >> bits; }
  [[nodiscard]] __device__ __forceinline__ int rank() const { return lane_index() & (size() - 1); }
};

// RowThreads for each output row. They add its parts in a fixed order.
__global__ void __launch_bounds__(kBlockThreads)
    sum_parts(const WorkList<OutputSlice> slices, const PartBlock* blocks, const PartIndex index,
              const RowThreads threads) {
  int64_t row = threads.row();
  if (row >= slices.units) return;
  const OutputSlice slice = slices.find(row);
  const float scale = index.scale(slice, row);
  char* const output = slice.output.at(row * slice.stride);
  for (int first = threads.rank(); first < slice.width;
       first += kColumnsPerThread * threads.size()) {
    float sums[kColumnsPerThread] = {};
    const auto for_each_column = [&](auto&& body) {
      TBE_UNROLL
      for (int i = 0; i < kColumnsPerThread; ++i) {
        const int column = first + i * threads.size();
        if (column < slice.width) body(column, sums[i]);
      }
    };
    index.for_each_part(slice, blocks, row, [&](const char* part) {
      for_each_column([&](int column, float& sum) { sum += read(part, index.dtype, column); });
    });
    for_each_column(
        [&](int column, float sum) { write(output, slice.output.dtype, column, scale * sum); });
  }
}

// RowThreads for each part.
__global__ void __launch_bounds__(kBlockThreads)
    copy_gradients(const WorkList<PartBlock> blocks, const OutputSlice* slices,
                   const PartIndex index, const RowThreads threads, float factor) {
  int64_t part = threads.row();
  if (part >= blocks.units) return;
  const PartBlock block = blocks.find(part);
  const OutputSlice slice = slices[block.slice];
  const int64_t row = index.part_rows[block.first_part + part];
  const float scale = index.scale(slice, row);
  const char* const source = slice.output.at(row * slice.stride);
  char* const target = block.rows + part * slice.width * size_of(index.dtype);
  for (int column = threads.rank(); column < slice.width; column += threads.size()) {
    const float gradient = factor * read(source, slice.output.dtype, column);
    write(target, index.dtype, column, scale * clip(gradient, slice.max_gradient));
  }
}

}  // namespace

void copy_words(const Stream& stream, const std::vector<WordCopy>& copies) {
  Scratch scratch;
  WorkList<WordCopy> list(
      copies, scratch, [](const WordCopy& copy) { return divide_up(copy.count, kWordsPerWarp); });
  scratch.allocate(stream);
  send_uploads(stream, scratch);
  stream.launch(copy_word_ranges, list.units * kWarpSize, {}, list);
}

void unpack_outputs(const Stream& stream, const OutputParts& parts) {
  Scratch scratch;
  WorkList<OutputSlice> slices(parts.slices, scratch,
                               [](const OutputSlice& slice) { return slice.rows; });
  const PartBlock* blocks = nullptr;
  scratch.upload(parts.blocks, &blocks);
  scratch.allocate(stream);
  send_uploads(stream, scratch);
  const RowThreads threads(parts.slices);
  stream.launch(sum_parts, slices.units * threads.size(), {}, slices, blocks, parts.index, threads);
}

void pack_gradients(const Stream& stream, const OutputParts& parts, float factor) {
  Scratch scratch;
  WorkList<PartBlock> blocks(parts.blocks, scratch,
                             [](const PartBlock& block) { return block.parts; });
  const OutputSlice* slices = nullptr;
  scratch.upload(parts.slices, &slices);
  scratch.allocate(stream);
  send_uploads(stream, scratch);
  const RowThreads threads(parts.slices);
  stream.launch(copy_gradients, blocks.units * threads.size(), {}, blocks, slices, parts.index,
                threads, factor);
}

}  // namespace tbe::cuda
