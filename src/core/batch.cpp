#include "core/batch.h"

#include "core/errors.h"
#include "core/size_limits.h"

namespace tbe {

int64_t Batch::output_bytes() const {
  if (ids.pooling == Pooling::kSequence) {
    return ids.indices.size * tables[0].dim * size_of(output.dtype);
  }
  int64_t elements = 0;
  for (const Segment& segment : segments) elements += segment.bags() * tables[segment.table].dim;
  return elements * size_of(output.dtype);
}

void require_bag_counts(const Ids& ids, int64_t features, const std::vector<int64_t>& batch_sizes) {
  require(ids.offsets.size >= 1, "offsets must have one entry per bag plus one, not none");
  if (batch_sizes.empty()) {
    require(ids.bags() % features == 0, "offsets has ", ids.offsets.size, " entries; with ",
            features, " features it must have ", features, " * batch size + 1");
    return;
  }
  constexpr const char* kName = "batch_size_per_feature_per_rank";
  require(batch_sizes.size() % features == 0, kName, " has ", batch_sizes.size(),
          " entries, which is not one per rank for each of ", features, " features");
  const size_t ranks = batch_sizes.size() / features;
  int64_t bags = 0;
  for (size_t block = 0; block < batch_sizes.size(); ++block) {
    const int64_t size = batch_sizes[block];
    require(0 <= size && size <= kMaxBags, kName, "[", block / ranks, "][", block % ranks, "] is ",
            size, "; allowed are 0 to ", kMaxBags);
    bags += size;
  }
  require(bags == ids.bags(), kName, " adds up to ", bags, " bags, so offsets must have ", bags + 1,
          " entries, not ", ids.offsets.size);
}

std::vector<Segment> fixed_segments(const std::vector<Table>& tables,
                                    const std::vector<int32_t>& feature_tables, int64_t batch_size,
                                    Pooling pooling, int64_t row_stride) {
  std::vector<Segment> segments;
  if (batch_size == 0) return segments;
  segments.reserve(feature_tables.size());
  int64_t column = 0;
  int32_t feature = 0;
  for (const int32_t table : feature_tables) {
    const int64_t first_bag = feature * batch_size;
    segments.push_back({first_bag, first_bag + batch_size, column, row_stride, feature++, table});
    if (pooling != Pooling::kSequence) column += tables[table].dim;
  }
  return segments;
}

std::vector<Segment> variable_segments(const std::vector<Table>& tables,
                                       const std::vector<int32_t>& feature_tables,
                                       const std::vector<int64_t>& batch_sizes) {
  const size_t features = feature_tables.size();
  const size_t ranks = batch_sizes.size() / features;

  std::vector<int64_t> block_offsets(batch_sizes.size());
  int64_t offset = 0;
  for (size_t rank = 0; rank < ranks; ++rank) {
    for (size_t feature = 0; feature < features; ++feature) {
      const size_t block = feature * ranks + rank;
      block_offsets[block] = offset;
      offset += batch_sizes[block] * tables[feature_tables[feature]].dim;
    }
  }

  std::vector<Segment> segments;
  int64_t bag = 0;
  for (size_t block = 0; block < batch_sizes.size(); ++block) {
    if (batch_sizes[block] == 0) continue;
    const auto feature = static_cast<int32_t>(block / ranks);
    const int32_t table = feature_tables[feature];
    segments.push_back(
        {bag, bag + batch_sizes[block], block_offsets[block], tables[table].dim, feature, table});
    bag += batch_sizes[block];
  }
  return segments;
}

std::vector<Segment> segments_of_ids(const Batch& batch, const std::vector<int32_t>& feature_tables,
                                     const std::vector<int64_t>& batch_sizes) {
  const auto features = static_cast<int64_t>(feature_tables.size());
  require_bag_counts(batch.ids, features, batch_sizes);
  if (!batch_sizes.empty()) return variable_segments(batch.tables, feature_tables, batch_sizes);
  return fixed_segments(batch.tables, feature_tables, batch.ids.bags() / features, Pooling::kSum,
                        0);
}

}  // namespace tbe
