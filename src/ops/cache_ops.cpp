// The module's private ops for the cache whose index lies on the device: core/device_cache.h.
//
// `buffers` and `tables` describe the tables themselves. `slots` has a matrix for each of their
// quantities with a row for each slot, and then the slots' ids, their ways, and the counts.
#include <torch/csrc/stable/library.h>

#include <tuple>

#include "core/errors.h"
#include "ops/grouping.h"
#include "ops/options.h"
#include "ops/table_layout.h"

namespace tbe::ops {
namespace {

using Tensors = std::vector<Tensor>;
using Integers = std::vector<int64_t>;

template <class T>
T* array_of(const char* name, const Tensor& tensor, int64_t count, const Device& device) {
  require_device(name, tensor, device);
  const auto bytes = static_cast<int64_t>(tensor.numel() * tensor.element_size());
  const bool fits = tensor.is_contiguous() && bytes == count * int64_t{sizeof(T)} &&
                    reinterpret_cast<uintptr_t>(tensor.data_ptr()) % alignof(Way) == 0;
  require(fits, name, " must be ", count * sizeof(T), " contiguous, aligned bytes");
  return static_cast<T*>(tensor.mutable_data_ptr());
}

class CacheCall {
 public:
  CacheCall(const Tensors& buffers, const Tensor& tables, const Integers& is_cached,
            const Tensors& slots, int64_t sets)
      : runtime(slots.at(0).device()), calls(runtime.backend().device_cache()) {
    require(calls != nullptr, "only the CUDA back end keeps a cache's index on the device");
    batch.tables = read_tables(buffers, tables, {}, runtime);
    cache.tables = read_cached_tables(buffers, tables, is_cached, runtime);
    for (size_t table = 0; table < is_cached.size(); ++table) {
      cache.rows += is_cached[table] != 0 ? batch.tables[table].rows : 0;
    }
    read_slots(slots, sets);
  }

  void read_batch(const Tensor& feature_tables, const Tensor& indices, const Tensor& offsets,
                  const Integers& batch_sizes) {
    indices_ = as_integers("indices", indices, runtime.device());
    offsets_ = as_integers("offsets", offsets, runtime.device());
    batch.ids = {int_array("indices", indices_), int_array("offsets", offsets_)};
    batch.segments = segments_of_ids(
        batch, read_feature_tables(feature_tables, batch.tables.size()), batch_sizes);
  }

  void set_policy(bool evicts_by_frequency, int64_t pinned_calls) {
    require(pinned_calls >= 0, "pinned_calls cannot be negative");
    cache.evicts_by_frequency = evicts_by_frequency;
    cache.pinned_calls = static_cast<uint32_t>(lesser<int64_t>(pinned_calls, UINT32_MAX));
  }

  TorchRuntime runtime;
  const DeviceCacheCalls* calls;
  DeviceCache cache = {};
  Batch batch;

 private:
  void read_slots(const Tensors& slots, int64_t sets) {
    const auto quantities = static_cast<int64_t>(slots.size()) - 3;
    require(1 <= quantities && quantities <= kMaxCacheColumns, "slots has ", slots.size(),
            " tensors");
    const int64_t count = slots[quantities].numel();
    require(1 <= sets && sets <= count / kWays && count <= INT32_MAX, count, " slots cannot be ",
            sets, " sets");
    CacheSlots& own = cache.slots;
    const Device& device = runtime.device();
    for (int64_t i = 0; i < quantities; ++i) {
      const auto bytes = static_cast<int64_t>(slots[i].numel() * slots[i].element_size()) / count;
      require(bytes % 2 == 0 && bytes <= INT32_MAX, "a slot cannot have ", bytes, " bytes");
      own.columns[i] = {array_of<char>("each of slots", slots[i], count * bytes, device),
                        static_cast<int32_t>(bytes)};
    }
    own.ids = array_of<int64_t>("the slots' ids", slots[quantities], count, device);
    own.ways = array_of<Way>("the ways", slots[quantities + 1], count, device);
    own.counts = array_of<CacheCounts>("the counts", slots[quantities + 2], 1, device);
    own.sets = sets;
    own.overflow = count - sets * kWays;
    for (const CachedTable& table : cache.tables) {
      for (int i = 0; i < kMaxCacheColumns; ++i) {
        require(table.columns[i].bytes <= own.columns[i].bytes, "a row is wider than the slots");
      }
    }
  }

  Tensor indices_;
  Tensor offsets_;
};

// Returns the batch's indices and offsets for the slots. With `writes`, the rows of trainable
// tables count as changed.
std::tuple<Tensor, Tensor> cache_acquire(
    const Tensors& buffers, const Tensor& tables, const Integers& is_cached, const Tensors& slots,
    int64_t sets, const Tensor& feature_tables, const Tensor& indices, const Tensor& offsets,
    const Integers& batch_sizes, bool evicts_by_frequency, int64_t pinned_calls, bool writes,
    bool stays_bad, int64_t bounds_check_mode, const std::optional<Tensor>& bounds_check_warning) {
  CacheCall call(buffers, tables, is_cached, slots, sets);
  call.read_batch(feature_tables, indices, offsets, batch_sizes);
  call.set_policy(evicts_by_frequency, pinned_calls);
  require(lesser(indices.numel(), call.cache.rows) <= call.cache.slots.overflow,
          "the overflow is too small for ", indices.numel(), " ids");
  for (size_t table = 0; writes && table < call.batch.tables.size(); ++table) {
    call.cache.tables[table % is_cached.size()].is_written |= call.batch.tables[table].trainable;
  }
  const Device& device = call.runtime.device();
  const BoundsCheck check = bounds_check(device, bounds_check_mode, bounds_check_warning);
  const Tensor new_indices = allocate({indices.numel()}, ScalarType::Long, device);
  const Tensor new_offsets = allocate({offsets.numel()}, ScalarType::Long, device);
  const BatchInSlots result = {static_cast<int64_t*>(new_indices.mutable_data_ptr()),
                               static_cast<int64_t*>(new_offsets.mutable_data_ptr()), stays_bad};
  call.calls->acquire(call.cache, call.batch, check, result, call.runtime);
  return {new_indices, new_offsets};
}

// The caller's stream waits for the prefetch when the result is dropped.
Tensor cache_prefetch(const Tensors& buffers, const Tensor& tables, const Integers& is_cached,
                      const Tensors& slots, int64_t sets, const Tensor& feature_tables,
                      const Tensor& indices, const Tensor& offsets, const Integers& batch_sizes,
                      bool evicts_by_frequency, int64_t pinned_calls) {
  CacheCall call(buffers, tables, is_cached, slots, sets);
  call.read_batch(feature_tables, indices, offsets, batch_sizes);
  call.set_policy(evicts_by_frequency, pinned_calls);
  StartedWork* work = call.calls->prefetch(call.cache, call.batch, call.runtime).release();
  const auto drop = [device = call.runtime.device()](void* memory) {
    drop_work(std::unique_ptr<StartedWork>(static_cast<StartedWork*>(memory)), device);
  };
  return torch::stable::from_blob(work, {1}, {1}, cpu_device(), ScalarType::Byte, drop);
}

void cache_flush(const Tensors& buffers, const Tensor& tables, const Integers& is_cached,
                 const Tensors& slots, int64_t sets) {
  CacheCall call(buffers, tables, is_cached, slots, sets);
  call.calls->flush(call.cache, call.runtime);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_tbe, library) {
  const std::string cache =
      "Tensor(a!)[] buffers, Tensor tables, int[] is_cached, Tensor(b!)[] slots, int sets";
  const std::string batch =
      cache +
      ", Tensor feature_tables, Tensor indices, Tensor offsets, int[] batch_sizes, "
      "bool evicts_by_frequency, int pinned_calls";
  library.def(concatenate("cache_acquire(", batch,
                          ", bool writes, bool stays_bad, int bounds_check_mode, "
                          "Tensor(c!)? bounds_check_warning) -> (Tensor, Tensor)")
                  .c_str());
  library.def(concatenate("cache_prefetch(", batch, ") -> Tensor").c_str());
  library.def(concatenate("cache_flush(", cache, ") -> ()").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(_tbe, CompositeExplicitAutograd, library) {
  library.impl("cache_acquire", TORCH_BOX(&cache_acquire));
  library.impl("cache_prefetch", TORCH_BOX(&cache_prefetch));
  library.impl("cache_flush", TORCH_BOX(&cache_flush));
}

}  // namespace tbe::ops
