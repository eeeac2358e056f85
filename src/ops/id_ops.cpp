// The module's private ops that read a batch's ids but no rows.
#include <torch/csrc/stable/library.h>

#include <tuple>

#include "core/errors.h"
#include "core/size_limits.h"
#include "ops/routes.h"
#include "ops/runtime.h"

namespace tbe::ops {
namespace {

// A batch in which each feature has a table of its own, of which only the size is known.
class IdBatch {
 public:
  IdBatch(const Tensor& indices, const Tensor& offsets, const std::vector<int64_t>& feature_rows,
          const std::vector<int64_t>& batch_sizes)
      : runtime(indices.device()),
        indices_(as_integers("indices", indices, runtime.device())),
        offsets_(as_integers("offsets", offsets, runtime.device())) {
    const auto features = static_cast<int64_t>(feature_rows.size());
    require(features >= 1, "feature_rows needs at least one entry");
    std::vector<int32_t> feature_tables;
    for (const int64_t rows : feature_rows) {
      require(rows >= 0 || rows == kHashed, "feature_rows has ", rows, "; it cannot be below -1");
      feature_tables.push_back(static_cast<int32_t>(batch.tables.size()));
      batch.tables.emplace_back().rows = rows;
    }
    batch.ids = {int_array("indices", indices_), int_array("offsets", offsets_)};
    batch.segments = segments_of_ids(batch, feature_tables, batch_sizes);
  }

  [[nodiscard]] Tensor allocate_integers(const Shape& shape) const {
    return allocate(shape, ScalarType::Long, runtime.device());
  }

  TorchRuntime runtime;
  Batch batch;

 private:
  Tensor indices_;
  Tensor offsets_;
};

int64_t* integers(const Tensor& tensor) { return static_cast<int64_t*>(tensor.mutable_data_ptr()); }

// Returns the indices and offsets, the number of faults, and a description of the first.
std::tuple<Tensor, Tensor, int64_t, std::string> repair_batch(
    const Tensor& indices, const Tensor& offsets, const std::vector<int64_t>& feature_rows,
    const std::vector<int64_t>& batch_sizes, bool report_faults) {
  IdBatch call(indices, offsets, feature_rows, batch_sizes);
  const Tensor new_indices = call.allocate_integers({indices.numel()});
  const Tensor new_offsets = call.allocate_integers({offsets.numel()});
  const Faults faults = call.runtime.backend().repair(
      call.batch, report_faults, {integers(new_indices), integers(new_offsets)}, call.runtime);
  return {new_indices, new_offsets, faults.count, faults.count > 0 ? describe(faults.first) : ""};
}

// Returns the arrays of Buckets: the counts, which are `faults`, `distinct_rows` and `sizes` end to
// end; the offsets; the ids; the matrix of PartArrays; and the weights, which may be empty.
std::vector<Tensor> bucketize(const Tensor& features, const Tensor& indices, const Tensor& offsets,
                              const std::optional<Tensor>& weights,
                              const std::vector<int64_t>& bag_counts, ScalarType id_type,
                              bool gives_places) {
  const HostRows<Feature> rows("features", features);
  const Bucketing bucketing = bucketing_of(rows);
  const bool ids_are_64_bit = id_type == ScalarType::Long;
  std::vector<int64_t> feature_rows;
  for (const Feature& feature : rows) {
    require(ids_are_64_bit ||
                (id_type == ScalarType::Int && 0 <= feature.rows && feature.rows <= INT32_MAX),
            "ids of type ", to_text(id_type), " cannot number ", feature.rows, " rows");
    feature_rows.push_back(feature.rows);
  }
  require(bag_counts.empty() || bag_counts.size() == feature_rows.size(),
          "bag_counts needs a number for each feature");
  IdBatch call(indices, offsets, feature_rows, bag_counts);
  const Device& device = call.runtime.device();
  const int64_t size = indices.numel();
  if (weights) {
    call.batch.ids.sample_weights = reinterpret_cast<const float*>(
        message_address("weights", *weights, ScalarType::Float, size, device));
  }

  const Tensor counts =
      call.allocate_integers({1 + bucketing.replicas + int64_t{2} * bucketing.buckets});
  const Tensor new_offsets = call.allocate_integers({offsets.numel()});
  const Tensor ids = allocate({size}, id_type, device);
  const Tensor parts =
      allocate({gives_places ? kPlaces + 1 : kPlaces, size}, ScalarType::Int, device);
  const Tensor new_weights = allocate({weights ? size : 0}, ScalarType::Float, device);
  const Buckets result = {ids.mutable_data_ptr(),
                          ids_are_64_bit,
                          weights ? static_cast<float*>(new_weights.mutable_data_ptr()) : nullptr,
                          gives_places ? part_array(parts, kPlaces) : nullptr,
                          part_array(parts, kPartStarts),
                          part_array(parts, kPartRows),
                          part_array(parts, kPartsOfIds),
                          integers(new_offsets),
                          integers(counts),
                          integers(counts) + 1,
                          reinterpret_cast<BucketSize*>(integers(counts) + 1 + bucketing.replicas)};
  call.runtime.backend().bucketize(call.batch, bucketing, result, call.runtime);
  return {counts, new_offsets, ids, parts, new_weights};
}

// The flags of a feature, as _ops/features.py has them.
constexpr int64_t kIsMean = 1;
constexpr int64_t kHasOffsets = 2;
constexpr int64_t kHasPadding = 4;

// `tensors` has each feature's ids, of any shape, followed by its offsets if it has any. Returns
// the batch's indices, its offsets, and its per-sample weights, which are empty without a mean.
std::tuple<Tensor, Tensor, Tensor> pack_features(const std::vector<Tensor>& tensors,
                                                 const std::vector<int64_t>& bags,
                                                 const std::vector<int64_t>& padding,
                                                 const std::vector<int64_t>& flags) {
  require(!tensors.empty() && padding.size() == bags.size() && flags.size() == bags.size(),
          "bags, padding and flags need an entry for each feature");
  TorchRuntime runtime(tensors[0].device());
  std::vector<Tensor> kept;
  const auto next = [&] {
    require(kept.size() < tensors.size(), "tensors has too few entries");
    const Tensor& tensor = tensors[kept.size()];
    require_device("each feature", tensor, runtime.device());
    if (tensor.scalar_type() != ScalarType::Int) require_type("ids", tensor, ScalarType::Long);
    require(tensor.numel() <= kMaxIds, "a feature has ", tensor.numel(),
            " ids; allowed are at most ", kMaxIds);
    return int_array("ids", kept.emplace_back(as_contiguous(tensor)));
  };

  // One more feature, with one empty bag, writes the last offset.
  std::vector<FeatureIds> features(bags.size() + 1);
  features.back().bags = 1;
  int64_t id_count = 0;
  int64_t offset_count = 1;
  bool has_means = false;
  for (size_t index = 0; index < bags.size(); ++index) {
    FeatureIds& feature = features[index];
    feature.ids = next();
    feature.bags = bags[index];
    feature.padding = padding[index];
    feature.has_padding = (flags[index] & kHasPadding) != 0;
    feature.is_mean = (flags[index] & kIsMean) != 0;
    const bool has_offsets = (flags[index] & kHasOffsets) != 0;
    if (has_offsets) feature.own_offsets = next();
    const bool fits = feature.bags <= 0 ? feature.bags == 0 && feature.ids.size == 0
                      : has_offsets     ? feature.own_offsets.size == feature.bags + 1
                                        : feature.ids.size % feature.bags == 0;
    require(fits && feature.bags <= kMaxIds, "feature ", index, " has ", feature.ids.size,
            " ids, which do not make ", feature.bags, " bags");
    feature.length = feature.ids.size / greater<int64_t>(feature.bags, 1);
    id_count += feature.ids.size;
    offset_count += feature.bags;
    has_means |= feature.is_mean;
  }
  require(greater(id_count, offset_count) <= kMaxIds, "the features have ", id_count, " ids in ",
          offset_count - 1, " bags; allowed are at most ", kMaxIds);

  const Tensor indices = allocate({id_count}, ScalarType::Long, runtime.device());
  const Tensor offsets = allocate({offset_count}, ScalarType::Long, runtime.device());
  const Tensor weights = allocate({has_means ? id_count : 0}, ScalarType::Float, runtime.device());
  int64_t* const all_indices = integers(indices);
  int64_t* next_offsets = integers(offsets);
  auto* const all_weights = static_cast<float*>(weights.mutable_data_ptr());
  int64_t first_id = 0;
  for (FeatureIds& feature : features) {
    feature.first_id = first_id;
    feature.indices = all_indices + first_id;
    feature.weights = has_means ? all_weights + first_id : nullptr;
    feature.offsets = next_offsets;
    first_id += feature.ids.size;
    next_offsets += feature.bags;
  }
  runtime.backend().pack_features(features, runtime);
  return {indices, offsets, weights};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_tbe, library) {
  library.def(
      "repair_batch(Tensor indices, Tensor offsets, int[] feature_rows, int[] batch_sizes, "
      "bool report_faults) -> (Tensor, Tensor, int, str)");
  library.def(
      "bucketize(Tensor features, Tensor indices, Tensor offsets, Tensor? weights, "
      "int[] bag_counts, ScalarType id_type, bool gives_places) -> Tensor[]");
  library.def(
      "pack_features(Tensor[] tensors, SymInt[] bags, int[] padding, int[] flags) "
      "-> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(_tbe, CompositeExplicitAutograd, library) {
  library.impl("repair_batch", TORCH_BOX(&repair_batch));
  library.impl("bucketize", TORCH_BOX(&bucketize));
  library.impl("pack_features", TORCH_BOX(&pack_features));
}

}  // namespace tbe::ops
