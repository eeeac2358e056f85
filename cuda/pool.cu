// No sum crosses columns, so every thread works alone, on one vector of columns. Threads that are
// neighbours in a warp read neighbouring parts of a row, whatever its dim.
#include "pool.cuh"

#include <algorithm>

#include "output_rows.cuh"
#include "read_row.cuh"
#include "warp.cuh"

namespace tbe::cuda {
namespace {

// The usual batch has only whole, aligned vectors, in tables whose rows can be counted in 32 bits.
// Its kernels are compiled for that. Any other moves narrow vectors, and tests each access.
bool is_usual(const Batch& batch) {
  const auto is_usual_table = [&](const Segment& segment) {
    const Table& table = batch.tables[segment.table];
    return 0 < table.rows && table.rows <= UINT32_MAX &&
           with_type(table.weights.dtype, [&](auto type) {
             return has_whole_vectors<decltype(type)>(table.weights, table.dim);
           });
  };
  return !batch.segments.empty() && has_whole_vectors(batch) &&
         std::all_of(batch.segments.begin(), batch.segments.end(), is_usual_table);
}

// Reads one vector of columns from the rows of one table, whose fields it holds in registers.
// Unless kScaled, there are neither sample weights nor global decay.
template <class Weight, class Index, bool kScaled, bool kUsual>
class ColumnReader {
 public:
  static constexpr bool kIsScaled = kScaled;
  static constexpr bool kIsUsual = kUsual;
  static constexpr int kWidth = kUsual ? kWidthOf<Weight> : kNarrowWidth;

  // The vector of one id's row, perhaps still in flight.
  struct Part {
    bool has_row = false;
    Packed<Weight, kWidth> packed = {};
    float scale = 0;

    __device__ __forceinline__ void add_to(Vector<kWidth>& sum) const {
      sum = multiply_add(kScaled ? scale : 1.0F, packed.unpack(), sum);
    }

    [[nodiscard]] __device__ __forceinline__ Vector<kWidth> value() const {
      return kScaled ? scale * packed.unpack() : packed.unpack();
    }
  };

  const int column;
  const int count;

  __device__ __forceinline__ ColumnReader(const Ids& ids, const GlobalDecay& decay,
                                          const Table& table, int vector)
      : column(vector * kWidth),
        count(lesser(table.dim - column, kWidth)),
        ids_(ids),
        decay_(decay),
        table_(table),
        first_row_(opaque(table.weights.base + column * sizeof(Weight))) {}

  // Starts to load the rows of kCount ids from position `first` on, or of the `left` that remain.
  template <int kCount>
  __device__ __forceinline__ void fetch(unsigned first, int left, Part* parts) const {
    const Index* indices = opaque(static_cast<const Index*>(ids_.indices.data) + first);
    Index loaded[kCount];
    TBE_UNROLL
    for (int i = 0; i < kCount; ++i) loaded[i] = i < left ? __ldg(indices + i) : kPaddingIndex;
    TBE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      parts[i].has_row = kUsual ? loaded[i] != kPaddingIndex : table_.has_row_for(loaded[i]);
      if (!parts[i].has_row) continue;
      const auto row =
          static_cast<std::conditional_t<kUsual, uint32_t, uint64_t>>(table_.repaired(loaded[i]));
      const char* source =
          first_row_ + uint64_t{row} * static_cast<uint32_t>(table_.weights.stride);
      parts[i].packed = load_packed<kWidth, Access::kReadOnly, kUsual>(
          reinterpret_cast<const Weight*>(source), count);
      if constexpr (kScaled) {
        parts[i].scale = decay_factor(decay_, table_, row);
        if (ids_.sample_weights != nullptr)
          parts[i].scale *= __ldg(ids_.sample_weights + first + i);
      }
    }
  }

 private:
  const Ids& ids_;
  const GlobalDecay& decay_;
  Table table_;
  const char* first_row_;
};

struct Forward {
  BatchView batch;
  ReadOptions read;
  FaultReport report;

  template <class Reader>
  [[nodiscard]] __device__ __forceinline__ GlobalDecay decay() const {
    return Reader::kIsScaled ? GlobalDecay(read.global_decay, read.clock) : GlobalDecay();
  }

  // Stores the reader's columns of the first `rows` values, in rows of the output that are `stride`
  // elements apart.
  template <int kRows, class Reader>
  __device__ __forceinline__ void store(const Reader& reader, int64_t element, int64_t stride,
                                        int rows, const Vector<Reader::kWidth>* values) const {
    with_type(batch.output.dtype, [&](auto type) {
      auto* target = static_cast<decltype(type)*>(batch.output.data) + element + reader.column;
      TBE_UNROLL
      for (int i = 0; i < kRows; ++i, target += stride) {
        if (i == 0 || i < rows) store_vector<Reader::kIsUsual>(target, values[i], reader.count);
      }
    });
  }
};

// A thread's place among those that are numbered row by row: which share, and which vector of it.
struct Place {
  uint32_t share;
  int vector;

  __device__ __forceinline__ Place(uint64_t thread, unsigned vectors) {
    share = __popc(vectors) == 1 ? thread >> highest_bit(vectors) : thread / vectors;
    vector = static_cast<int>(thread - share * vectors);
  }
};

// Pools kBags consecutive bags side by side, so that short bags, too, keep rows in flight.
template <int kBags, class Reader>
__device__ __forceinline__ void pool_bags(const Forward& forward, const Segment& segment,
                                          unsigned first_bag, const Reader& reader) {
  constexpr int kDepth = kRowsInFlightForward / kBags;
  const int bags = static_cast<int>(segment.end_bag - first_bag);
  const int64_t* offsets = forward.batch.offsets + first_bag;
  unsigned begins[kBags + 1];
  TBE_UNROLL
  for (int bag = 0; bag <= kBags; ++bag) {
    begins[bag] = __ldg(offsets + (bag <= 1 ? bag : lesser(bag, bags)));
  }
  const auto length = [&](int bag) { return begins[bag + 1] - begins[bag]; };
  unsigned shortest = UINT32_MAX;
  unsigned longest = 0;
  Vector<Reader::kWidth> sums[kBags];
  TBE_UNROLL
  for (int bag = 0; bag < kBags; ++bag) {
    shortest = lesser(shortest, length(bag));
    longest = greater(longest, length(bag));
    sums[bag] = 0.0F;
  }

  typename Reader::Part parts[kBags][kDepth];
  const auto add_round = [&](unsigned done, bool is_full) {
    TBE_UNROLL
    for (int bag = 0; bag < kBags; ++bag) {
      reader.template fetch<kDepth>(
          begins[bag] + done, is_full ? kDepth : static_cast<int>(length(bag) - done), parts[bag]);
    }
    TBE_UNROLL
    for (int bag = 0; bag < kBags; ++bag) {
      TBE_UNROLL
      for (const auto& part : parts[bag]) {
        if (part.has_row) part.add_to(sums[bag]);
      }
    }
  };
  // The rounds in which every bag has all its ids need no test for the bags' ends.
  const unsigned full = shortest - shortest % kDepth;
  TBE_NO_UNROLL
  for (unsigned done = 0; done != full; done += kDepth) add_round(done, true);
  TBE_NO_UNROLL
  for (unsigned done = full; done < longest; done += kDepth) add_round(done, false);

  if (forward.batch.ids.pooling == Pooling::kMean) {
    TBE_UNROLL
    for (int bag = 0; bag < kBags; ++bag) sums[bag] = mean_scale(length(bag)) * sums[bag];
  }
  forward.store<kBags>(reader, segment.output_of_bag(first_bag), segment.output_stride, bags, sums);
}

// A thread pools one vector of kBags consecutive bags.
template <class Reader, int kBags>
__global__ void __launch_bounds__(kBlockThreads, blocks_with_registers(kBags == 1 ? 64 : 128))
    pool_rows(const Forward forward, const Pooler::Shares shares) {
  const BatchView& batch = forward.batch;
  forward.report.send(batch);
  const unsigned warp = warp_index();
  if (warp >= static_cast<unsigned>(shares.warps)) return;
  const unsigned index = last_that_holds(0, batch.segment_count - 1, [&](unsigned segment) {
    return __ldg(shares.first_warps + segment) <= warp;
  });
  const Segment segment = batch.segments[index];
  const Table& table = batch.tables[segment.table];
  const Place place(uint64_t{warp - shares.first_warps[index]} * kWarpSize + lane_index(),
                    divide_up<unsigned>(table.dim, Reader::kWidth));
  const auto first_bag = static_cast<unsigned>(segment.first_bag) + place.share * kBags;
  if (first_bag >= static_cast<unsigned>(segment.end_bag)) return;
  const GlobalDecay decay = forward.decay<Reader>();
  pool_bags<kBags>(forward, segment, first_bag, Reader(batch.ids, decay, table, place.vector));
}

// Copies the reader's columns of the ids in [first, end). Unless `is_read`, they become zeros.
template <class Reader>
__device__ __forceinline__ void copy_ids(const Forward& forward, const Reader& reader, int dim,
                                         unsigned first, unsigned end, bool is_read) {
  constexpr int kInFlight = kRowsInFlightForward;
  TBE_NO_UNROLL
  for (; first < end; first += kInFlight) {
    const auto left = static_cast<int>(end - first);
    typename Reader::Part parts[kInFlight];
    reader.template fetch<kInFlight>(first, is_read ? left : 0, parts);
    Vector<Reader::kWidth> rows[kInFlight];
    TBE_UNROLL
    for (int i = 0; i < kInFlight; ++i) rows[i] = parts[i].value();
    forward.store<kInFlight>(reader, int64_t{first} * dim, dim, left, rows);
  }
}

// A sequence, whose tables have one dim. A thread copies one vector of some consecutive ids.
template <class Reader>
__global__ void __launch_bounds__(kBlockThreads)
    copy_rows(const Forward forward, int dim, int ids_per_thread) {
  const BatchView& batch = forward.batch;
  forward.report.send(batch);
  const GlobalDecay decay = forward.decay<Reader>();
  const Place place(thread_index(), divide_up<unsigned>(dim, Reader::kWidth));
  unsigned first = place.share * ids_per_thread;
  const auto last_end = lesser<unsigned>(first + ids_per_thread, batch.ids.indices.size);
  while (first < last_end) {
    const bool is_in_a_bag = batch.is_in_a_bag(first);
    unsigned end = first + 1;
    int32_t table = 0;
    if (is_in_a_bag) {
      const Segment& segment = batch.segment_of_id(first);
      end = lesser<unsigned>(last_end, batch.offsets[segment.end_bag]);
      table = segment.table;
    }
    copy_ids(forward, Reader(batch.ids, decay, batch.tables[table], place.vector), dim, first, end,
             is_in_a_bag);
    first = end;
  }
}

}  // namespace

Pooler::Pooler(const Batch& batch, Scratch& scratch)
    : batch_(batch),
      is_usual_(is_usual(batch)),
      has_short_bags_(batch.ids.indices.size < kShortBag * batch.ids.bags()) {
  if (batch.ids.pooling == Pooling::kSequence) return;
  const int width = is_usual_ ? 16 / size_of(batch.tables[0].weights.dtype) : kNarrowWidth;
  std::vector<uint32_t> first_warps;
  first_warps.reserve(batch.segments.size());
  for (const Segment& segment : batch.segments) {
    first_warps.push_back(shares_.warps);
    const int64_t shares = divide_up(segment.bags(), has_short_bags_ ? kShortBagsPerThread : 1);
    shares_.warps +=
        divide_up(shares * divide_up(batch.tables[segment.table].dim, width), kWarpSize);
  }
  scratch.upload(first_warps, &shares_.first_warps);
}

// Even a batch without output gets a thread, to send the report.
template <class Reader>
void Pooler::launch_with(const Stream& stream, const BatchView& view, const ReadOptions& read,
                         const FaultReport& report) const {
  const Forward forward = {view, read, report};
  if (batch_.ids.pooling != Pooling::kSequence) {
    return stream.launch(
        has_short_bags_ ? pool_rows<Reader, kShortBagsPerThread> : pool_rows<Reader, 1>,
        greater<int64_t>(shares_.warps * kWarpSize, 1), {}, forward, shares_);
  }
  const int dim = batch_.tables[0].dim;
  const int vectors = divide_up(dim, Reader::kWidth);
  const int64_t ids = batch_.ids.indices.size;
  const int ids_per_thread = stream.items_per_warp(ids * vectors / kWarpSize, kRowsInFlightForward,
                                                   kMostIdsPerCopyingThread);
  stream.launch(copy_rows<Reader>, greater<int64_t>(divide_up(ids, ids_per_thread) * vectors, 1),
                {}, forward, dim, ids_per_thread);
}

void Pooler::launch(const Stream& stream, const BatchView& view, const ReadOptions& read,
                    const FaultReport& report) const {
  const bool is_scaled = batch_.ids.sample_weights != nullptr || read.global_decay.enabled;
  with_type(batch_.tables[0].weights.dtype, [&](auto weight) {
    batch_.ids.indices.visit([&](const auto* indices) {
      using Weight = decltype(weight);
      using Index = std::decay_t<decltype(*indices)>;
      if (!is_usual_) {
        launch_with<ColumnReader<Weight, Index, true, false>>(stream, view, read, report);
      } else if (is_scaled) {
        launch_with<ColumnReader<Weight, Index, true, true>>(stream, view, read, report);
      } else {
        launch_with<ColumnReader<Weight, Index, false, true>>(stream, view, read, report);
      }
    });
  });
}

}  // namespace tbe::cuda
