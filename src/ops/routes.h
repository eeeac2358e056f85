// A sharding plan as the exchange's ops are given it. Python's `Routes` writes the two matrices.
#pragma once

#include "core/messages.h"
#include "ops/tensors.h"

namespace tbe::ops {

// A row of the matrix `features`.
struct Feature {
  int64_t rows;
  int64_t dim;
  int64_t pooling;
  int64_t shards;
  int64_t splits_rows;  // otherwise every shard has all rows, and some of the columns
  int64_t is_hashed;
  int64_t replica;
};

// A row of the matrix `routes`: one shard of one feature. They are sorted by rank and then by
// lookup, which is their order in every message. A replicated feature has one, to this rank.
struct Route {
  int64_t rank;
  int64_t lookup;  // which of that rank's lookups serves it
  int64_t table;   // within that lookup
  int64_t feature;
  int64_t shard;
  int64_t first_column;
  int64_t width;
};

// The rows of an int64 tensor on the host, which must outlive this.
template <class Row>
class HostRows {
 public:
  HostRows(const char* name, const Tensor& tensor);

  [[nodiscard]] const Row* begin() const { return rows_; }
  [[nodiscard]] const Row* end() const { return rows_ + size_; }
  [[nodiscard]] int64_t size() const { return size_; }
  const Row& operator[](int64_t index) const { return rows_[index]; }

 private:
  const Row* rows_;
  int64_t size_;
};

Bucketing bucketing_of(const HostRows<Feature>& features);

// The arguments that the ops after `bucketize` begin with.
struct RouteArguments {
  const Tensor& features;
  const Tensor& routes;
  const std::vector<int64_t>& world;  // this rank, the number of ranks, and that of lookups
  const Tensor& bucket_sizes;         // as `bucketize` gave them, but on the host
};

// The routes, with what one batch sends along each.
class Routes {
 public:
  // A bucket of the batch.
  struct Load {
    int64_t first;  // the position of its first id, which is also the number of its first part
    BucketSize size;
  };

  explicit Routes(const RouteArguments& arguments);

  [[nodiscard]] Load load_of(const Route& route) const;
  [[nodiscard]] int64_t ids_of_feature(int64_t feature) const;
  [[nodiscard]] int64_t ids() const { return first_ids_.back(); }

  // Where a route's lookup and rank are in a flat list of all pairs.
  [[nodiscard]] int64_t pair_of(const Route& route) const {
    return route.lookup * ranks + route.rank;
  }

  HostRows<Feature> features;
  HostRows<Route> routes;
  int64_t rank;
  int64_t ranks;
  int64_t lookups;

 private:
  HostRows<BucketSize> sizes_;
  Bucketing bucketing_;
  std::vector<int64_t> first_ids_;  // of each bucket, and the end of the last
};

// The matrix `parts`, which holds these arrays of Buckets.
enum PartArray : uint8_t { kPartStarts, kPartRows, kPartsOfIds, kPlaces };

int32_t* part_array(const Tensor& parts, PartArray array);

// The address of a message or another contiguous tensor, after checking that it has `elements`.
char* message_address(const char* name, const Tensor& tensor, ScalarType type, int64_t elements,
                      const Device& device);

}  // namespace tbe::ops
