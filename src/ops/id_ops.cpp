// The module's private ops that read a batch's ids but no rows.
#include <torch/csrc/stable/library.h>

#include <tuple>

#include "core/errors.h"
#include "core/size_limits.h"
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
      require(rows >= 0, "feature_rows has ", rows, "; it cannot be negative");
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

// Returns the arrays of Buckets.
std::tuple<Tensor, Tensor, Tensor> bucketize(const Tensor& indices, const Tensor& offsets,
                                             const std::vector<int64_t>& feature_rows,
                                             const std::vector<int64_t>& batch_sizes,
                                             int64_t shards, bool hashed) {
  require(1 <= shards && shards <= kMaxShards, "shards is ", shards, "; allowed are 1 to ",
          kMaxShards);
  IdBatch call(indices, offsets, feature_rows, batch_sizes);
  const Tensor ids = call.allocate_integers({indices.numel()});
  const Tensor lengths = call.allocate_integers({shards, call.batch.ids.bags()});
  const Tensor places = call.allocate_integers({indices.numel()});
  call.runtime.backend().bucketize(call.batch, {static_cast<int32_t>(shards), hashed},
                                   {integers(ids), integers(lengths), integers(places)},
                                   call.runtime);
  return {ids, lengths, places};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_tbe, library) {
  library.def(
      "repair_batch(Tensor indices, Tensor offsets, int[] feature_rows, int[] batch_sizes, "
      "bool report_faults) -> (Tensor, Tensor, int, str)");
  library.def(
      "bucketize(Tensor indices, Tensor offsets, int[] feature_rows, int[] batch_sizes, "
      "int shards, bool hashed) -> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(_tbe, CompositeExplicitAutograd, library) {
  library.impl("repair_batch", TORCH_BOX(&repair_batch));
  library.impl("bucketize", TORCH_BOX(&bucketize));
}

}  // namespace tbe::ops
