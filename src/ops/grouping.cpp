#include "ops/grouping.h"

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "core/errors.h"

namespace tbe::ops {
namespace {

struct Record {
  std::unique_ptr<Grouping> grouping;
  Batch batch;
  Shape output_shape;
  Device device;
  char handle_memory = 0;
};

// Records are found by address, so that no other tensor can pass for a handle.
struct Records {
  std::mutex mutex;
  std::unordered_map<const void*, std::unique_ptr<Record>> by_handle;
};

// Never freed: a handle may outlive static objects.
Records& records() {
  static auto* const all = new Records;
  return *all;
}

std::unique_ptr<Record> take_record(void* handle_memory) {
  const std::scoped_lock lock(records().mutex);
  return std::move(records().by_handle.extract(handle_memory).mapped());
}

void release(void* handle_memory) {
  const std::unique_ptr<Record> record = take_record(handle_memory);
  drop_work(std::move(record->grouping), record->device);
}

// A call leaves out the quantities that it does not read.
bool has_array(const RowArray& known, const RowArray& needed) {
  return needed.base == nullptr || std::tie(known.base, known.stride, known.dtype) ==
                                       std::tie(needed.base, needed.stride, needed.dtype);
}

bool has_table(const Table& known, const Table& needed) {
  return std::tie(known.rows, known.dim, known.trainable) ==
             std::tie(needed.rows, needed.dim, needed.trainable) &&
         has_array(known.weights, needed.weights) && has_array(known.prev_iter, needed.prev_iter) &&
         has_array(known.ids, needed.ids) &&
         std::equal(known.states, known.states + kMaxStates, needed.states, has_array);
}

// The rows of a gradient may be further apart than those of the output.
bool is_same_but_for_stride(const Segment& a, const Segment& b) {
  return std::tie(a.first_bag, a.end_bag, a.output_offset, a.feature, a.table) ==
         std::tie(b.first_bag, b.end_bag, b.output_offset, b.feature, b.table);
}

bool serves(const Record& record, const Call& call) {
  const Batch& known = record.batch;
  const Batch& needed = call.batch();
  return record.output_shape == call.output_shape() && known.ids.pooling == needed.ids.pooling &&
         known.ids.indices.size == needed.ids.indices.size &&
         std::equal(known.tables.begin(), known.tables.end(), needed.tables.begin(),
                    needed.tables.end(), has_table) &&
         std::equal(known.segments.begin(), known.segments.end(), needed.segments.begin(),
                    needed.segments.end(), is_same_but_for_stride);
}

}  // namespace

void drop_work(std::unique_ptr<StartedWork> work, const Device& device) {
  try {
    const TorchRuntime restores_the_current_device(device);
    work.reset();
  } catch (const std::exception&) {  // a forked child has no device, so it has none to restore
    work.reset();
  }
}

Tensor grouping_handle(const Call& lookup, std::unique_ptr<Grouping> grouping) {
  auto record = std::make_unique<Record>(
      Record{std::move(grouping), lookup.batch(), lookup.output_shape(), lookup.device()});
  void* memory = &record->handle_memory;
  {
    const std::scoped_lock lock(records().mutex);
    records().by_handle.emplace(memory, std::move(record));
  }
  return torch::stable::from_blob(memory, {1}, {1}, cpu_device(), ScalarType::Byte, release);
}

Grouping* find_grouping(const Tensor& handle, const Call& call) {
  require_device("grouping", handle, cpu_device());
  const std::scoped_lock lock(records().mutex);
  const auto found = records().by_handle.find(handle.const_data_ptr());
  require(found != records().by_handle.end(), "grouping must be None, or come from the module");
  return serves(*found->second, call) ? found->second->grouping.get() : nullptr;
}

}  // namespace tbe::ops
