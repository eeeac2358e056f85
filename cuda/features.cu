// Joins the ids of separate features: one launch, and one more if any is a mean.
#include "calls.cuh"
#include "device_batch.cuh"
#include "warp.cuh"
#include "work_list.cuh"

namespace tbe::cuda {
namespace {

// A thread per id or bag, whichever a feature has more of.
__global__ void __launch_bounds__(kBlockThreads) join_features(const WorkList<FeatureIds> list) {
  int64_t unit = thread_index();
  if (unit >= list.units) return;
  const FeatureIds feature = list.find(unit);
  if (unit < feature.bags) feature.offsets[unit] = feature.offset_of(unit);
  if (unit >= feature.ids.size) return;
  feature.indices[unit] = feature.index_of(feature.ids[unit]);
  if (feature.weights != nullptr) feature.weights[unit] = 1;
}

// A thread per bag of a mean.
__global__ void __launch_bounds__(kBlockThreads) weigh_means(const WorkList<FeatureIds> list) {
  int64_t bag = thread_index();
  if (bag >= list.units) return;
  const FeatureIds feature = list.find(bag);
  static_cast<void>(feature.weigh_bag(bag));
}

}  // namespace

void pack_features(const Stream& stream, const std::vector<FeatureIds>& features) {
  Scratch scratch;
  WorkList<FeatureIds> all(
      features, scratch, [](const FeatureIds& each) { return greater(each.ids.size, each.bags); });
  WorkList<FeatureIds> means(features, scratch,
                             [](const FeatureIds& each) { return each.is_mean ? each.bags : 0; });
  scratch.allocate(stream);
  send_uploads(stream, scratch);
  stream.launch(join_features, all.units, {}, all);
  stream.launch(weigh_means, means.units, {}, means);
}

}  // namespace tbe::cuda
