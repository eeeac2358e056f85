// The batch layout: which feature a bag belongs to and where its output lies.
#pragma once

#include <cstdint>
#include <vector>

#include "core/table.h"

namespace tbe {

enum class Pooling : uint8_t { kSum = 0, kMean = 1, kSequence = 2 };

TBE_INLINE float mean_scale(int64_t length) {
  return length > 0 ? 1.0F / static_cast<float>(length) : 1.0F;
}

// Contiguous int32 or int64 values.
struct IntArray {
  const void* data = nullptr;
  int64_t size = 0;
  bool is_64_bit = true;

  template <class Body>
  TBE_INLINE decltype(auto) visit(Body&& body) const {
    if (is_64_bit) return body(static_cast<const int64_t*>(data));
    return body(static_cast<const int32_t*>(data));
  }

  TBE_INLINE int64_t operator[](int64_t position) const {
    return is_64_bit ? static_cast<const int64_t*>(data)[position]
                     : static_cast<const int32_t*>(data)[position];
  }
};

// Consecutive bags of one feature whose outputs are evenly spaced: all of the feature's bags or,
// with variable batch sizes, those of one rank. Never empty.
struct Segment {
  int64_t first_bag;
  int64_t end_bag;
  int64_t output_offset;  // in elements, like the stride
  int64_t output_stride;
  int32_t feature;
  int32_t table;

  [[nodiscard]] TBE_INLINE int64_t bags() const { return end_bag - first_bag; }

  [[nodiscard]] TBE_INLINE int64_t output_of_bag(int64_t bag) const {
    return output_offset + (bag - first_bag) * output_stride;
  }

  // In a sequence, each id has an output row of its own.
  [[nodiscard]] TBE_INLINE int64_t output_of_id(int64_t position) const {
    return position * output_stride;
  }
};

// The caller's ids, as given: neither indices nor offsets can be trusted.
struct Ids {
  IntArray indices;
  IntArray offsets;
  const float* sample_weights = nullptr;
  Pooling pooling = Pooling::kSum;

  [[nodiscard]] TBE_INLINE int64_t bags() const { return offsets.size - 1; }

  // Repaired offsets are the running maximum of the clamped ones.
  [[nodiscard]] TBE_INLINE int64_t clamp_offset(int64_t offset) const {
    return lesser(greater<int64_t>(offset, 0), indices.size);
  }

  // What pooling multiplies each row of a bag by.
  [[nodiscard]] TBE_INLINE float bag_scale(int64_t length) const {
    return pooling == Pooling::kMean ? mean_scale(length) : 1.0F;
  }
};

// The output of a lookup, or its gradient, addressed through the segments.
struct Output {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  [[nodiscard]] TBE_INLINE char* at(int64_t element) const {
    return static_cast<char*>(data) + element * size_of(dtype);
  }
};

class Grouping;
struct ServedTables;

// All that `tables`, `ids` and `output` point to lies in the back end's memory.
struct Batch {
  std::vector<Table> tables;      // unless they are served, all with weights of one dtype
  std::vector<Segment> segments;  // in the order of the bags, covering them all
  Ids ids;
  Output output;
  Grouping* grouping = nullptr;          // from Backend::lookup_and_group
  const ServedTables* served = nullptr;  // only for Backend::lookup; it says where the rows lie

  // Of a contiguous output.
  [[nodiscard]] TBE_EXPORT int64_t output_bytes() const;
};

// The last `i` in [0, count) with key(i) <= value, for ascending keys; 0 if there is none.
template <class Count, class Value, class Key>
TBE_INLINE Count last_not_above(Count count, Value value, Key&& key) {
  Count low = 0;
  while (count > 1) {
    const Count half = count / 2;
    if (key(low + half) <= value) low += half;
    count -= half;
  }
  return low;
}

// Throws unless the offsets give every feature equally many bags or, if there are `batch_sizes`
// (see below), that many.
TBE_EXPORT void require_bag_counts(const Ids& ids, int64_t features,
                                   const std::vector<int64_t>& batch_sizes);

// `batch_size` bags for every feature. Output rows are `row_stride` elements apart.
TBE_EXPORT std::vector<Segment> fixed_segments(const std::vector<Table>& tables,
                                               const std::vector<int32_t>& feature_tables,
                                               int64_t batch_size, Pooling pooling,
                                               int64_t row_stride);

// `batch_sizes[feature * ranks + rank]` bags for each feature and rank; the output is rank-major.
TBE_EXPORT std::vector<Segment> variable_segments(const std::vector<Table>& tables,
                                                  const std::vector<int32_t>& feature_tables,
                                                  const std::vector<int64_t>& batch_sizes);

// For a batch that has no output. Throws as require_bag_counts does.
TBE_EXPORT std::vector<Segment> segments_of_ids(const Batch& batch,
                                                const std::vector<int32_t>& feature_tables,
                                                const std::vector<int64_t>& batch_sizes);

}  // namespace tbe
