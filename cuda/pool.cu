// No sum crosses columns, so every thread works alone, on one vector of columns. Threads that are
// neighbours in a warp read neighbouring parts of a row, whatever its dim.
#include "pool.cuh"

#include <algorithm>

#include "output_rows.cuh"
#include "warp.cuh"

namespace tbe::cuda {
namespace {

Vectors vectors_of(const Batch& batch, const Segment& segment) {
  if (batch.served != nullptr) return Vectors::kNarrow;
  const Table& table = batch.tables[segment.table];
  const bool has_whole_rows = with_type(table.weights.dtype, [&](auto type) {
    return has_whole_vectors<decltype(type)>(table.weights, table.dim);
  });
  const bool is_usual = 0 < table.rows && table.rows <= UINT32_MAX && has_whole_rows &&
                        has_whole_vectors(batch, segment);
  return is_usual ? Vectors::kWhole : Vectors::kNarrow;
}

// Reads one vector of columns from the rows of one table, whose fields it holds in registers.
// Unless kScaled, there are neither sample weights nor global decay.
template <class Weight, class Index, bool kScaled, Vectors kVectors>
class ColumnReader {
 public:
  static constexpr bool kIsScaled = kScaled;
  static constexpr bool kIsWhole = kVectors == Vectors::kWhole;
  static constexpr int kWidth = kIsWhole ? kWidthOf<Weight> : kNarrowWidth;

  // The vector of one id's row and what scales it, all perhaps still in flight.
  struct Part {
    bool has_row = false;
    Packed<Weight, kWidth> packed = {};
    float sample_weight = 1;
    int64_t prev_iter = 0;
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
      parts[i].has_row = kIsWhole ? loaded[i] != kPaddingIndex : table_.has_row_for(loaded[i]);
      if (!parts[i].has_row) continue;
      const auto row =
          static_cast<std::conditional_t<kIsWhole, uint32_t, uint64_t>>(table_.repaired(loaded[i]));
      const char* source =
          first_row_ + uint64_t{row} * static_cast<uint32_t>(table_.weights.stride);
      parts[i].packed = load_packed<kWidth, Access::kReadOnly, kIsWhole>(
          reinterpret_cast<const Weight*>(source), count);
      if (kScaled && decay_.active()) {
        parts[i].prev_iter = __ldg(table_.prev_iter.row<const int64_t>(row));
      }
      if (kScaled && ids_.sample_weights != nullptr) {
        parts[i].sample_weight = __ldg(ids_.sample_weights + first + i);
      }
    }
  }

  // Waits for the part's loads.
  [[nodiscard]] __device__ __forceinline__ float scale(const Part& part) const {
    if constexpr (!kScaled) return 1;
    return (decay_.active() ? decay_.factor(part.prev_iter) : 1.0F) * part.sample_weight;
  }

  [[nodiscard]] static __device__ __forceinline__ Vector<kWidth> values(const Part& part) {
    return part.packed.unpack();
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
  const char* const* found_rows;  // of served tables

  template <class Reader>
  [[nodiscard]] __device__ __forceinline__ Reader reader(const GlobalDecay& decay,
                                                         const Table& table, int vector) const {
    if constexpr (std::is_same_v<Reader, FoundRowReader<kNarrowWidth>>) {
      return {batch.ids, found_rows, table, vector};
    } else {
      return {batch.ids, decay, table, vector};
    }
  }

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
        if (i == 0 || i < rows) store_vector<Reader::kIsWhole>(target, values[i], reader.count);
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
    vector = static_cast<int>(thread - uint64_t{share} * vectors);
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
        if (!part.has_row) continue;
        sums[bag] = multiply_add(reader.scale(part), reader.values(part), sums[bag]);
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
__global__ void __launch_bounds__(kBlockThreads, blocks_with_registers(kBags > 1           ? 128
                                                                       : Reader::kIsScaled ? 96
                                                                                           : 64))
    pool_rows(const Forward forward, const Shares shares) {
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
  pool_bags<kBags>(forward, segment, first_bag, forward.reader<Reader>(decay, table, place.vector));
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
    for (int i = 0; i < kInFlight; ++i) {
      rows[i] = reader.values(parts[i]);
      if (Reader::kIsScaled && parts[i].has_row) rows[i] = reader.scale(parts[i]) * rows[i];
    }
    forward.store<kInFlight>(reader, int64_t{first} * dim, dim, left, rows);
  }
}

// A sequence, whose tables have one dim. A thread copies one vector of some consecutive ids.
template <class Reader>
__global__ void __launch_bounds__(kBlockThreads, blocks_with_registers(Reader::kIsScaled ? 96 : 64))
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
    copy_ids(forward, forward.reader<Reader>(decay, batch.tables[table], place.vector), dim, first,
             end, is_in_a_bag);
    first = end;
  }
}

// Even a batch without output gets a thread, to send the report.
template <class Reader>
void launch_pool(const Stream& stream, const Forward& forward, const Shares& shares,
                 bool has_short_bags) {
  stream.launch(has_short_bags ? pool_rows<Reader, kShortBagsPerThread> : pool_rows<Reader, 1>,
                greater<int64_t>(shares.warps * kWarpSize, 1), {}, forward, shares);
}

template <class Reader>
void launch_copy(const Stream& stream, const Forward& forward, int dim) {
  const int vectors = divide_up(dim, Reader::kWidth);
  const int64_t ids = forward.batch.ids.indices.size;
  const int ids_per_thread = stream.items_per_warp(ids * vectors / kWarpSize, kRowsInFlightForward,
                                                   kMostIdsPerCopyingThread);
  stream.launch(copy_rows<Reader>, greater<int64_t>(divide_up(ids, ids_per_thread) * vectors, 1),
                {}, forward, dim, ids_per_thread);
}

// Calls `body` with the Tag of the reader for these vectors of the batch.
template <class Body>
void with_reader(const Batch& batch, const ReadOptions& read, Vectors vectors, Body&& body) {
  if (batch.served != nullptr) return body(Tag<FoundRowReader<kNarrowWidth>>{});
  with_type(batch.tables[0].weights.dtype, [&](auto weight) {
    batch.ids.indices.visit([&](const auto* indices) {
      using Weight = decltype(weight);
      using Index = std::decay_t<decltype(*indices)>;
      if (vectors == Vectors::kNarrow) {
        body(Tag<ColumnReader<Weight, Index, true, Vectors::kNarrow>>{});
      } else if (batch.ids.sample_weights != nullptr || read.global_decay.enabled) {
        body(Tag<ColumnReader<Weight, Index, true, Vectors::kWhole>>{});
      } else {
        body(Tag<ColumnReader<Weight, Index, false, Vectors::kWhole>>{});
      }
    });
  });
}

}  // namespace

Pooler::Pooler(const Batch& batch, Scratch& scratch)
    : batch_(batch),
      finder_(batch, scratch),
      has_short_bags_(batch.ids.indices.size < kShortBag * batch.ids.bags()) {
  if (batch.ids.pooling == Pooling::kSequence) return;
  share_out(Vectors::kWhole, whole_, scratch);
  share_out(Vectors::kNarrow, narrow_, scratch);
}

void Pooler::share_out(Vectors vectors, Shares& shares, Scratch& scratch) const {
  const int size = size_of(batch_.tables[0].weights.dtype);
  const int width = vectors == Vectors::kWhole ? 16 / size : kNarrowWidth;
  std::vector<uint32_t> first_warps;
  first_warps.reserve(batch_.segments.size());
  for (const Segment& segment : batch_.segments) {
    first_warps.push_back(shares.warps);
    if (vectors_of(batch_, segment) != vectors) continue;
    const int64_t threads = divide_up(segment.bags(), has_short_bags_ ? kShortBagsPerThread : 1) *
                            divide_up(batch_.tables[segment.table].dim, width);
    shares.warps += divide_up(threads, kWarpSize);
  }
  if (shares.warps > 0) scratch.upload(first_warps, &shares.first_warps);
}

void Pooler::launch(const Stream& stream, const BatchView& view, const ReadOptions& read,
                    const FaultReport& report) const {
  const char* const* found_rows = finder_.launch(stream, view);
  if (batch_.ids.pooling == Pooling::kSequence) {
    const auto is_whole = [&](const Segment& segment) {
      return vectors_of(batch_, segment) == Vectors::kWhole;
    };
    const bool are_whole = !batch_.segments.empty() &&
                           std::all_of(batch_.segments.begin(), batch_.segments.end(), is_whole);
    return with_reader(batch_, read, are_whole ? Vectors::kWhole : Vectors::kNarrow, [&](auto tag) {
      launch_copy<typename decltype(tag)::Type>(stream, {view, read, report, found_rows},
                                                batch_.tables[0].dim);
    });
  }
  const auto pool = [&](Vectors vectors, const Shares& shares, const FaultReport& its_report) {
    with_reader(batch_, read, vectors, [&](auto tag) {
      launch_pool<typename decltype(tag)::Type>(stream, {view, read, its_report, found_rows},
                                                shares, has_short_bags_);
    });
  };
  if (narrow_.warps == 0) return pool(Vectors::kWhole, whole_, report);
  pool(Vectors::kNarrow, narrow_, report);
  if (whole_.warps > 0) pool(Vectors::kWhole, whole_, {});
}

}  // namespace tbe::cuda
