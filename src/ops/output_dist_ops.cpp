// The private ops between a batch's output and the rows that its shards return, or get back as
// their gradient.
//
// Each lookup and rank has a block, which holds its routes' in their order. `starts` says where
// it begins, or is kNoBlock to leave it out. This rank's blocks lie in `own`, which has a tensor
// for each lookup, and the others in `message`.
#include <torch/csrc/stable/library.h>

#include "core/errors.h"
#include "ops/routes.h"
#include "ops/runtime.h"

namespace tbe::ops {
namespace {

using Integers = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;

constexpr int64_t kNoBlock = -1;

// The address of each route's share of its block, which has elements_of(route); null for none.
template <class Elements>
std::vector<char*> locate(const Routes& routes, const Tensor& message, const Tensors& own,
                          Integers starts, Elements&& elements_of) {
  require(static_cast<int64_t>(own.size()) == routes.lookups &&
              static_cast<int64_t>(starts.size()) == routes.ranks * routes.lookups,
          "own needs a tensor for each lookup, and starts a number for each lookup and rank");
  std::vector<std::pair<char*, int64_t>> memory;
  const auto add = [&](const char* name, const Tensor& tensor) {
    memory.emplace_back(message_address(name, tensor, message.scalar_type(), 0, message.device()),
                        tensor.numel());
  };
  for (const Tensor& tensor : own) add("own", tensor);
  add("message", message);

  const auto element_size = static_cast<int64_t>(message.element_size());
  std::vector<char*> addresses;
  addresses.reserve(routes.routes.size());
  for (const Route& route : routes.routes) {
    int64_t& next = starts[routes.pair_of(route)];
    const int64_t elements = next == kNoBlock ? 0 : elements_of(route);
    const auto [base, size] = memory[route.rank == routes.rank ? route.lookup : routes.lookups];
    require(elements == 0 || (next >= 0 && elements <= size - next), "a block lies out of range");
    addresses.push_back(elements == 0 ? nullptr : base + next * element_size);
    next += elements;
  }
  return addresses;
}

bool is_sequence(const Feature& feature) {
  return static_cast<Pooling>(feature.pooling) == Pooling::kSequence;
}

// That of the pooled features, which is flat if their numbers of bags may differ, and then each
// sequence's.
std::vector<Shape> output_shapes(const Routes& routes, const Integers& bag_counts, bool is_flat) {
  require(static_cast<int64_t>(bag_counts.size()) == routes.features.size(),
          "bag_counts needs a number for each feature");
  std::vector<Shape> shapes = {is_flat ? Shape{0} : Shape{bag_counts[0], 0}};
  for (int64_t number = 0; number < routes.features.size(); ++number) {
    const Feature& feature = routes.features[number];
    require(is_flat ? bag_counts[number] >= 0 : bag_counts[number] == bag_counts[0],
            "bag_counts is out of range");
    if (is_sequence(feature)) {
      shapes.push_back({routes.ids_of_feature(number), feature.dim});
    } else {
      shapes[0].back() += feature.dim * (is_flat ? bag_counts[number] : 1);
    }
  }
  return shapes;
}

// The arguments that describe the batch, after those of the routes.
struct PartArguments {
  const Integers& bag_counts;
  const Tensor& offsets;
  const Tensor& parts;
  const Tensor& message;
  const Tensors& own;
  const Integers& starts;
};

// `outputs` have output_shapes(), and a stride of 1 along their last axis.
OutputParts describe(const Routes& routes, const PartArguments& batch, const Tensors& outputs,
                     const std::vector<double>& max_gradients) {
  const std::vector<char*> addresses =
      locate(routes, batch.message, batch.own, batch.starts,
             [&](const Route& route) { return routes.load_of(route).size.parts * route.width; });
  Integers first_shards = {0};
  for (const Feature& feature : routes.features) {
    first_shards.push_back(first_shards.back() + feature.shards);
  }
  require(first_shards.back() == routes.routes.size(), "every shard needs one route");
  Integers route_of_shard(routes.routes.size());
  for (int64_t number = 0; number < routes.routes.size(); ++number) {
    const Route& route = routes.routes[number];
    route_of_shard[first_shards[route.feature] + route.shard] = number;
  }

  OutputParts result;
  int64_t first_bag = 0;
  int64_t pooled_before = 0;
  auto next_sequence = outputs.begin() + 1;
  for (int64_t number = 0; number < routes.features.size(); ++number) {
    const Feature& feature = routes.features[number];
    const int64_t bags = batch.bag_counts[number];
    const Tensor& tensor = is_sequence(feature) ? *next_sequence++ : outputs[0];
    const bool is_flat = tensor.dim() == 1;
    const Output whole = {const_cast<void*>(aligned_address("an output", tensor)),
                          float_dtype("an output", tensor.scalar_type())};
    const int64_t first = is_sequence(feature) ? 0 : pooled_before;
    if (!is_sequence(feature)) pooled_before += feature.dim * (is_flat ? bags : 1);
    for (int64_t shard = 0; shard < feature.shards; ++shard) {
      const int64_t index = route_of_shard[first_shards[number] + shard];
      const Route& route = routes.routes[index];
      if (shard == 0 || feature.splits_rows == 0) {
        result.slices.push_back(
            {{whole.at(first + route.first_column), whole.dtype},
             is_flat ? feature.dim : tensor.stride(0),
             first_bag,
             static_cast<int32_t>(is_sequence(feature) ? tensor.size(0) : bags),
             static_cast<int32_t>(route.width),
             static_cast<int32_t>(result.blocks.size()),
             0,
             max_gradients.empty() ? kNoClipping : static_cast<float>(max_gradients.at(number)),
             static_cast<Pooling>(feature.pooling),
             feature.splits_rows != 0 && feature.shards > 1});
      }
      if (addresses[index] == nullptr) continue;
      const Routes::Load load = routes.load_of(route);
      result.blocks.push_back({addresses[index], static_cast<int32_t>(load.first),
                               static_cast<int32_t>(load.size.parts),
                               static_cast<int32_t>(result.slices.size() - 1)});
      ++result.slices.back().blocks;
    }
    first_bag += bags;
  }

  const Device device = batch.message.device();
  require_device("parts", batch.parts, device);
  result.index = {reinterpret_cast<const int64_t*>(message_address(
                      "offsets", batch.offsets, ScalarType::Long, first_bag + 1, device)),
                  part_array(batch.parts, kPartRows), part_array(batch.parts, kPartsOfIds),
                  float_dtype("message", batch.message.scalar_type())};
  return result;
}

// Returns the outputs. No block may be left out.
Tensors unpack_outputs(const Tensor& features, const Tensor& route_rows, const Integers& world,
                       const Tensor& bucket_sizes, const Integers& bag_counts,
                       const Tensor& offsets, const Tensor& parts, const Tensor& message,
                       const Tensors& own, const Integers& starts, bool is_flat, ScalarType dtype) {
  const Routes routes({features, route_rows, world, bucket_sizes});
  require(std::count(starts.begin(), starts.end(), kNoBlock) == 0, "a block is left out");
  TorchRuntime runtime(message.device());
  Tensors outputs;
  for (const Shape& shape : output_shapes(routes, bag_counts, is_flat)) {
    outputs.push_back(allocate(shape, dtype, runtime.device()));
  }
  runtime.backend().unpack_outputs(
      describe(routes, {bag_counts, offsets, parts, message, own, starts}, outputs, {}), runtime);
  return outputs;
}

// Fills the blocks with `factor` times the outputs' gradients. Those are then clipped, if there is
// a limit for each feature, and divided by the length of their bag for a mean.
void pack_gradients(const Tensor& features, const Tensor& route_rows, const Integers& world,
                    const Tensor& bucket_sizes, const Integers& bag_counts, const Tensor& offsets,
                    const Tensor& parts, const Tensor& message, const Tensors& own,
                    const Integers& starts, Tensors gradients, double factor,
                    const std::vector<double>& max_gradients) {
  const Routes routes({features, route_rows, world, bucket_sizes});
  TorchRuntime runtime(message.device());
  const auto shapes = output_shapes(routes, bag_counts, gradients.at(0).dim() == 1);
  require(gradients.size() == shapes.size(), "every output needs a gradient");
  for (size_t index = 0; index < shapes.size(); ++index) {
    Tensor& gradient = gradients[index];
    require_device("a gradient", gradient, runtime.device());
    require(gradient.sizes().equals(shapes[index]), "a gradient lacks its output's shape");
    if (gradient.stride(gradient.dim() - 1) != 1) gradient = as_contiguous(gradient);
  }
  runtime.backend().pack_gradients(
      describe(routes, {bag_counts, offsets, parts, message, own, starts}, gradients,
               max_gradients),
      static_cast<float>(factor), runtime);
}

// The blocks have a float for each id: the gradient of its weight. It goes to the id's place in
// the buckets, in the row of `result` that has the number of its column-wise shard, or in row 0.
void unpack_weight_gradients(const Tensor& features, const Tensor& route_rows,
                             const Integers& world, const Tensor& bucket_sizes,
                             const Tensor& message, const Tensors& own, const Integers& starts,
                             const Tensor& result) {
  const Routes routes({features, route_rows, world, bucket_sizes});
  TorchRuntime runtime(message.device());
  require_type("message", message, ScalarType::Float);
  require_rank("result", result, 2);
  auto* const rows = reinterpret_cast<uint32_t*>(
      message_address("result", result, ScalarType::Float, 0, runtime.device()));
  const std::vector<char*> addresses =
      locate(routes, message, own, starts,
             [&](const Route& route) { return routes.load_of(route).size.ids; });
  std::vector<WordCopy> copies;
  for (int64_t index = 0; index < routes.routes.size(); ++index) {
    if (addresses[index] == nullptr) continue;
    const Route& route = routes.routes[index];
    const int64_t row = routes.features[route.feature].splits_rows != 0 ? 0 : route.shard;
    require(row < result.size(0) && routes.ids() <= result.size(1), "result is too small");
    const Routes::Load load = routes.load_of(route);
    copies.push_back({reinterpret_cast<const uint32_t*>(addresses[index]),
                      rows + row * result.size(1) + load.first, load.size.ids});
  }
  runtime.backend().copy_words(copies, runtime);
}

// On the host, a large one comes from the pool of blocks, and so needs no fresh pages.
Tensor new_message(const Tensor& like, int64_t elements) {
  require(elements >= 0, "elements is ", elements, "; it cannot be negative");
  return allocate({elements}, like.scalar_type(), like.device());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_tbe, library) {
  library.def(
      "unpack_outputs(Tensor features, Tensor routes, int[] world, Tensor bucket_sizes, "
      "int[] bag_counts, Tensor offsets, Tensor parts, Tensor message, Tensor[] own, "
      "int[] starts, bool is_flat, ScalarType dtype) -> Tensor[]");
  library.def(
      "pack_gradients(Tensor features, Tensor routes, int[] world, Tensor bucket_sizes, "
      "int[] bag_counts, Tensor offsets, Tensor parts, Tensor(a!) message, Tensor(b!)[] own, "
      "int[] starts, Tensor[] gradients, float factor, float[] max_gradients) -> ()");
  library.def(
      "unpack_weight_gradients(Tensor features, Tensor routes, int[] world, Tensor bucket_sizes, "
      "Tensor message, Tensor[] own, int[] starts, Tensor(a!) result) -> ()");
  library.def("new_message(Tensor like, int elements) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(_tbe, CompositeExplicitAutograd, library) {
  library.impl("unpack_outputs", TORCH_BOX(&unpack_outputs));
  library.impl("pack_gradients", TORCH_BOX(&pack_gradients));
  library.impl("unpack_weight_gradients", TORCH_BOX(&unpack_weight_gradients));
  library.impl("new_message", TORCH_BOX(&new_message));
}

}  // namespace tbe::ops
