// The private ops that bring a batch's buckets to the ranks that hold their rows.
//
// The message of ids is 32-bit words. For each route it has the starts of the bucket's parts,
// counted from its first id; its ids; and its per-sample weights, if any rank has those. What a
// rank asks of itself is in no message.
#include <torch/csrc/stable/library.h>

#include <tuple>

#include "core/errors.h"
#include "core/size_limits.h"
#include "ops/routes.h"
#include "ops/runtime.h"

namespace tbe::ops {
namespace {

using Integers = std::vector<int64_t>;

uint32_t* words_of(const Tensor& tensor) {
  return static_cast<uint32_t*>(tensor.mutable_data_ptr());
}

// The three arrays of a bucket, or of a batch that is made of several.
struct IdArrays {
  uint32_t* starts;
  uint32_t* ids;
  uint32_t* weights;
  int64_t first_id;  // what `starts` calls ids[0]
};

// One batch's buckets, and the copies that an op makes of them and of messages.
class IdCopier {
 public:
  IdCopier(const Routes& routes, const Tensor& ids, const Tensor& parts,
           const std::optional<Tensor>& weights)
      : runtime(ids.device()), words_per_id_(ids.scalar_type() == ScalarType::Long ? 2 : 1) {
    const auto words = [&](const char* name, const Tensor& tensor, ScalarType type) {
      return reinterpret_cast<uint32_t*>(
          message_address(name, tensor, type, routes.ids(), runtime.device()));
    };
    require_device("parts", parts, runtime.device());
    own_ = {reinterpret_cast<uint32_t*>(part_array(parts, kPartStarts)),
            words("ids", ids, words_per_id_ == 2 ? ScalarType::Long : ScalarType::Int),
            weights ? words("weights", *weights, ScalarType::Float) : nullptr, 0};
    require(parts.size(1) >= routes.ids(), "parts is not of this batch");
    is_weighted_ = weights.has_value();
  }

  [[nodiscard]] int64_t words(const BucketSize& size) const {
    return size.parts + size.ids * (words_per_id_ + (is_weighted_ ? 1 : 0));
  }

  [[nodiscard]] IdArrays own_bucket(const Routes::Load& load) const {
    return after(own_, {load.first, load.first});
  }

  [[nodiscard]] IdArrays in_message(uint32_t* start, const BucketSize& size) const {
    return {start, start + size.parts, start + size.parts + size.ids * words_per_id_, 0};
  }

  [[nodiscard]] IdArrays after(const IdArrays& arrays, const BucketSize& size) const {
    return {arrays.starts + size.parts, arrays.ids + size.ids * words_per_id_,
            is_weighted_ ? arrays.weights + size.ids : nullptr, arrays.first_id + size.ids};
  }

  void add(const IdArrays& source, const IdArrays& target, const BucketSize& size) {
    if (size.ids == 0) return;
    const auto shift = static_cast<uint32_t>(target.first_id - source.first_id);
    copies.push_back({source.starts, target.starts, size.parts, shift});
    copies.push_back({source.ids, target.ids, size.ids * words_per_id_});
    if (is_weighted_) copies.push_back({source.weights, target.weights, size.ids});
  }

  void run() { runtime.backend().copy_words(copies, runtime); }

  TorchRuntime runtime;
  std::vector<WordCopy> copies;

 private:
  IdArrays own_ = {};
  int64_t words_per_id_;
  bool is_weighted_ = false;
};

// Calls body(rank, route, size) for each bucket that is sent to this rank and is not empty, rank
// after rank. Row r of `received` ends with the sizes that rank r sends along this rank's routes,
// those of replicated features left out.
template <class Body>
void for_each_received(const Routes& routes, const Tensor& received, Body&& body) {
  std::vector<const Route*> own;
  int64_t sizes_per_rank = 0;
  for (const Route& route : routes.routes) {
    if (route.rank != routes.rank) continue;
    own.push_back(&route);
    sizes_per_rank += routes.features[route.feature].replica == kNotReplicated ? 1 : 0;
  }
  const auto* rows = reinterpret_cast<const int64_t*>(message_address(
      "received", received, ScalarType::Long, 2 * sizes_per_rank * routes.ranks, cpu_device()));
  const int64_t row_length = received.numel() / routes.ranks;
  for (int64_t rank = 0; rank < routes.ranks; ++rank) {
    const auto* next = reinterpret_cast<const BucketSize*>(rows + (rank + 1) * row_length);
    next -= sizes_per_rank;
    for (const Route* route : own) {
      const bool is_sent = routes.features[route->feature].replica == kNotReplicated;
      BucketSize size = is_sent ? *next++ : BucketSize{};
      if (rank == routes.rank) size = routes.load_of(*route).size;
      require(0 <= size.parts && size.parts <= size.ids && size.ids <= kMaxIds,
              "received is out of range");
      if (size.ids > 0) body(rank, *route, size);
    }
  }
}

// Returns the message, and its words to and from each rank.
std::tuple<Tensor, Integers, Integers> pack_ids(const Tensor& features, const Tensor& route_rows,
                                                const Integers& world, const Tensor& bucket_sizes,
                                                const Tensor& received, const Tensor& ids,
                                                const Tensor& parts,
                                                const std::optional<Tensor>& weights) {
  const Routes routes({features, route_rows, world, bucket_sizes});
  IdCopier copier(routes, ids, parts, weights);
  Integers words_to(routes.ranks);
  Integers words_from(routes.ranks);
  int64_t total = 0;
  for (const Route& route : routes.routes) {
    const int64_t words = route.rank == routes.rank ? 0 : copier.words(routes.load_of(route).size);
    words_to[route.rank] += words;
    total += words;
  }
  for_each_received(routes, received, [&](int64_t rank, const Route&, const BucketSize& size) {
    if (rank != routes.rank) words_from[rank] += copier.words(size);
  });

  const Tensor message = allocate({total}, ScalarType::Int, copier.runtime.device());
  uint32_t* next = words_of(message);
  for (const Route& route : routes.routes) {
    if (route.rank == routes.rank) continue;
    const Routes::Load load = routes.load_of(route);
    copier.add(copier.own_bucket(load), copier.in_message(next, load.size), load.size);
    next += copier.words(load.size);
  }
  copier.run();
  return {message, words_to, words_from};
}

Tensor on_host(const Integers& values) {
  Tensor tensor = allocate({static_cast<int64_t>(values.size())}, ScalarType::Long, cpu_device());
  std::copy(values.begin(), values.end(), static_cast<int64_t*>(tensor.mutable_data_ptr()));
  return tensor;
}

// The batch of one of this rank's lookups. Each bucket is a feature, and each part a bag.
struct ReceivedBatch {
  BucketSize size = {};
  Integers feature_tables;
  // Variable batch sizes with two "ranks": all other ranks, and this one. A lookup lays its output
  // out by those, so the sums to be sent lie together, ahead of the ones that stay. The bags are
  // still in the order of the real ranks, so that no sum depends on who holds a table.
  Integers batch_sizes;
  IdArrays next = {};
};

// Returns, for each lookup, its indices, offsets, per-sample weights, feature_tables and
// batch_sizes. Then four matrices with a number for each lookup and rank: the elements of the sums
// that this rank makes for it, those of the sums that it gets from it, and the same for ids.
std::tuple<std::vector<Tensor>, Tensor> unpack_ids(
    const Tensor& features, const Tensor& route_rows, const Integers& world,
    const Tensor& bucket_sizes, const Tensor& received, const Tensor& ids, const Tensor& parts,
    const std::optional<Tensor>& weights, const Tensor& message) {
  const Routes routes({features, route_rows, world, bucket_sizes});
  IdCopier copier(routes, ids, parts, weights);
  const Device& device = copier.runtime.device();
  const int64_t pairs = routes.ranks * routes.lookups;
  const Tensor traffic =
      allocate({4, routes.lookups, routes.ranks}, ScalarType::Long, cpu_device());
  auto* const sums_made = static_cast<int64_t*>(traffic.mutable_data_ptr());
  int64_t* const sums_asked = sums_made + pairs;
  int64_t* const ids_received = sums_asked + pairs;
  int64_t* const ids_sent = ids_received + pairs;
  std::fill_n(sums_made, 4 * pairs, 0);
  for (const Route& route : routes.routes) {
    const BucketSize size = routes.load_of(route).size;
    sums_asked[routes.pair_of(route)] += size.parts * route.width;
    ids_sent[routes.pair_of(route)] += size.ids;
  }

  std::vector<ReceivedBatch> batches(routes.lookups);
  int64_t words = 0;
  for_each_received(routes, received, [&](int64_t rank, const Route& route, BucketSize size) {
    const bool is_own = rank == routes.rank;
    ReceivedBatch& batch = batches[route.lookup];
    batch.size = {batch.size.parts + size.parts, batch.size.ids + size.ids};
    batch.feature_tables.push_back(route.table);
    batch.batch_sizes.insert(batch.batch_sizes.end(),
                             {is_own ? 0 : size.parts, is_own ? size.parts : 0});
    sums_made[route.lookup * routes.ranks + rank] += size.parts * route.width;
    ids_received[route.lookup * routes.ranks + rank] += size.ids;
    words += is_own ? 0 : copier.words(size);
  });

  std::vector<Tensor> tensors;
  for (ReceivedBatch& batch : batches) {
    const auto [bags, count] = batch.size;
    require(count <= kMaxBags, "the ranks send this one ", count, " ids; allowed are at most ",
            kMaxBags);
    if (count == 0) {  // an update must still count the step, and the ops need a feature
      batch.feature_tables = {0};
      batch.batch_sizes = {0, 0};
    }
    const Tensor indices = allocate({count}, ids.scalar_type(), device);
    const Tensor offsets = allocate({bags + 1}, ScalarType::Int, device);
    const Tensor its_weights = allocate({weights ? count : 0}, ScalarType::Float, device);
    batch.next = {words_of(offsets), words_of(indices), words_of(its_weights), 0};
    copier.copies.push_back({nullptr, words_of(offsets) + bags, 1, static_cast<uint32_t>(count)});
    tensors.insert(tensors.end(), {indices, offsets, its_weights, on_host(batch.feature_tables),
                                   on_host(batch.batch_sizes)});
  }

  auto* next = reinterpret_cast<uint32_t*>(
      message_address("message", message, ScalarType::Int, words, device));
  for_each_received(routes, received, [&](int64_t rank, const Route& route, BucketSize size) {
    IdArrays& target = batches[route.lookup].next;
    if (rank == routes.rank) {
      copier.add(copier.own_bucket(routes.load_of(route)), target, size);
    } else {
      copier.add(copier.in_message(next, size), target, size);
      next += copier.words(size);
    }
    target = copier.after(target, size);
  });
  copier.run();
  return {tensors, traffic};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_tbe, library) {
  library.def(
      "pack_ids(Tensor features, Tensor routes, int[] world, Tensor bucket_sizes, "
      "Tensor received, Tensor ids, Tensor parts, Tensor? weights) -> (Tensor, int[], int[])");
  library.def(
      "unpack_ids(Tensor features, Tensor routes, int[] world, Tensor bucket_sizes, "
      "Tensor received, Tensor ids, Tensor parts, Tensor? weights, Tensor message) "
      "-> (Tensor[], Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(_tbe, CompositeExplicitAutograd, library) {
  library.impl("pack_ids", TORCH_BOX(&pack_ids));
  library.impl("unpack_ids", TORCH_BOX(&unpack_ids));
}

}  // namespace tbe::ops
