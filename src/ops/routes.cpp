#include "ops/routes.h"

#include "core/errors.h"
#include "core/size_limits.h"

namespace tbe::ops {

template <class Row>
HostRows<Row>::HostRows(const char* name, const Tensor& tensor) {
  constexpr int64_t kColumns = sizeof(Row) / sizeof(int64_t);
  rows_ = reinterpret_cast<const Row*>(
      message_address(name, tensor, ScalarType::Long, 0, cpu_device()));
  size_ = tensor.numel() / kColumns;
  require(tensor.numel() % kColumns == 0, name, " needs rows of ", kColumns, " numbers");
}

template class HostRows<Feature>;
template class HostRows<Route>;
template class HostRows<BucketSize>;

Bucketing bucketing_of(const HostRows<Feature>& features) {
  require(1 <= features.size() && features.size() <= kMaxTables, "there are ", features.size(),
          " features; allowed are 1 to ", kMaxTables);
  Bucketing bucketing;
  bucketing.features.reserve(features.size());
  for (const Feature& feature : features) {
    require(1 <= feature.shards && feature.shards <= kMaxShards, "a feature has ", feature.shards,
            " shards; allowed are 1 to ", kMaxShards);
    const bool takes_any_id =
        feature.rows == kHashed && feature.is_hashed != 0 && feature.replica == kNotReplicated;
    require((feature.rows >= 1 || takes_any_id) && 1 <= feature.dim && feature.dim <= kMaxDim &&
                0 <= feature.pooling && feature.pooling <= 2 && kNotReplicated <= feature.replica &&
                feature.replica < features.size() &&
                (feature.replica == kNotReplicated || feature.rows <= kMaxRows),
            "a feature's rows, dim, pooling or replica is out of range");
    const auto shards = static_cast<int32_t>(feature.splits_rows != 0 ? feature.shards : 1);
    const auto replica = static_cast<int32_t>(feature.replica);
    require(bucketing.buckets < INT32_MAX - shards, "the features have too many shards in all");
    bucketing.features.push_back({{shards, feature.is_hashed != 0},
                                  bucketing.buckets,
                                  replica,
                                  static_cast<Pooling>(feature.pooling)});
    bucketing.buckets += shards;
    bucketing.replicas = greater(bucketing.replicas, replica + 1);
  }
  return bucketing;
}

Routes::Routes(const RouteArguments& arguments)
    : features("features", arguments.features),
      routes("routes", arguments.routes),
      rank(arguments.world.at(0)),
      ranks(arguments.world.at(1)),
      lookups(arguments.world.at(2)),
      sizes_("bucket_sizes", arguments.bucket_sizes),
      bucketing_(bucketing_of(features)) {
  require(0 <= rank && rank < ranks && lookups >= 1, "world is ", to_text(arguments.world));
  require(sizes_.size() == bucketing_.buckets, "bucket_sizes has ", sizes_.size(),
          " rows, but there are ", bucketing_.buckets, " buckets");
  first_ids_.reserve(sizes_.size() + 1);
  first_ids_.push_back(0);
  for (const BucketSize& size : sizes_) {
    require(0 <= size.parts && size.parts <= size.ids && size.ids <= kMaxIds - ids(),
            "bucket_sizes is out of range");
    first_ids_.push_back(ids() + size.ids);
  }
  const auto within = [](int64_t value, int64_t end) { return 0 <= value && value < end; };
  for (const Route& route : routes) {
    require(within(route.rank, ranks) && within(route.lookup, lookups) &&
                within(route.feature, features.size()) &&
                within(route.shard, features[route.feature].shards) &&
                within(route.first_column, features[route.feature].dim) &&
                within(route.width - 1, features[route.feature].dim - route.first_column),
            "a route is out of range");
  }
}

Routes::Load Routes::load_of(const Route& route) const {
  const int64_t bucket = bucketing_.features[route.feature].first_bucket +
                         (features[route.feature].splits_rows != 0 ? route.shard : 0);
  return {first_ids_[bucket], sizes_[bucket]};
}

int64_t Routes::ids_of_feature(int64_t feature) const {
  const FeatureSharding& own = bucketing_.features[feature];
  return first_ids_[own.first_bucket + own.rows.shards] - first_ids_[own.first_bucket];
}

int32_t* part_array(const Tensor& parts, PartArray array) {
  require(parts.dim() == 2 && array < parts.size(0), "parts is not what bucketize returned");
  char* const start = message_address("parts", parts, ScalarType::Int, 0, parts.device());
  return reinterpret_cast<int32_t*>(start) + array * parts.size(1);
}

char* message_address(const char* name, const Tensor& tensor, ScalarType type, int64_t elements,
                      const Device& device) {
  require_device(name, tensor, device);
  require_type(name, tensor, type);
  require(tensor.is_contiguous(), name, " must be contiguous");
  require(tensor.numel() >= elements, name, " has ", tensor.numel(), " elements, but needs ",
          elements);
  return static_cast<char*>(const_cast<void*>(aligned_address(name, tensor)));
}

}  // namespace tbe::ops
