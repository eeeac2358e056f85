#include "bindings/cache.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "backends.h"
#include "bindings/arguments.h"
#include "cache/direct_slots.h"
#include "cache/row_cache.h"
#include "cache/usage_tracker.h"

namespace py = pybind11;

namespace tbe {
namespace {

using namespace cache;

// Address, count, and whether they have 64 bits.
using Integers = std::tuple<uintptr_t, int64_t, bool>;

Request to_request(const Integers& indices, const Integers& offsets,
                   std::vector<int32_t> feature_tables, std::vector<int64_t> batch_sizes,
                   BoundsMode bounds) {
  const auto array = [](const Integers& values) {
    return IntArray{pointer<void>(std::get<0>(values)), std::get<1>(values), std::get<2>(values)};
  };
  return {array(indices), array(offsets), std::move(feature_tables), std::move(batch_sizes),
          bounds};
}

// Never freed: a cache may outlive static objects.
Runtime& host_runtime() {
  static Runtime* const runtime = runtime_factory()(std::nullopt).release();
  return *runtime;
}

// The slots lie on that GPU or, without one, on the host. `ids` may be 0.
PoolSpec make_pool(int64_t capacity, int64_t limit, size_t row_bytes, const ColumnList& columns,
                   uintptr_t ids, std::optional<int> gpu, bool has_usage) {
  const auto copy = [gpu](const SlotCopy& rows) {
    const Backend& backend = gpu ? backend_for_cuda_tensors() : backend_for_cpu_tensors();
    return backend.copy_slots(rows, *runtime_factory()(gpu));
  };
  return {
      capacity, limit, row_bytes, {to_columns(columns), pointer<int64_t>(ids), copy}, has_usage};
}

py::dict to_dict(const CacheStats& stats) {
  using py::arg;
  return py::dict(arg("lookups") = stats.lookups, arg("misses") = stats.misses,
                  arg("evictions") = stats.evictions, arg("rows_read") = stats.rows_read,
                  arg("bytes_read") = stats.bytes_read, arg("rows_written") = stats.rows_written,
                  arg("bytes_written") = stats.bytes_written,
                  arg("cached_rows") = stats.cached_rows, arg("pinned_rows") = stats.pinned_rows);
}

void copy_out(const Rows& rows, uintptr_t packed) {
  std::copy_n(rows.row(0), rows.bytes(), pointer<char>(packed));
}

void bind_error(py::module_& module) {
  // Never freed: a translator may run as late as the interpreter does.
  static PyObject* const cache_full = py::exception<CacheFull>(module, "CacheFull").release().ptr();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const CacheFull& error) {
      PyErr_SetObject(cache_full, py::make_tuple(error.pool, error.slots_needed).ptr());
    }
  });
}

void bind_memory_store(py::module_& module) {
  using host::ReservedMemory;
  py::class_<ReservedMemory, MemoryStore::Array>(module, "ReservedMemory", py::buffer_protocol())
      .def_buffer([](ReservedMemory& self) {
        return py::buffer_info(self.data(), static_cast<py::ssize_t>(self.size()));
      });

  py::class_<MemoryPoolSpec>(module, "MemoryPool")
      .def(py::init([](int64_t limit, size_t row_bytes, const ColumnList& columns, bool has_usage) {
        return MemoryPoolSpec{limit, row_bytes, to_columns(columns), has_usage};
      }));

  py::class_<MemoryStore, Store, std::shared_ptr<MemoryStore>>(module, "MemoryStore")
      .def(py::init([](const TablePools& tables, const std::vector<MemoryPoolSpec>& pools) {
        return owned_by_this_process(std::make_unique<MemoryStore>(tables, pools));
      }))
      .def("arrays", &MemoryStore::arrays);
}

void bind_slots(py::module_& module) {
  py::class_<PoolSpec>(module, "Pool").def(py::init(&make_pool));

  py::class_<Lease, std::shared_ptr<Lease>>(module, "Lease", py::buffer_protocol())
      .def_buffer([](Lease& self) { return py::buffer_info(self.indices.get(), self.size); })
      .def_property_readonly("faults", [](const Lease& self) { return self.faults.count; })
      .def_property_readonly("warning",
                             [](const Lease& self) { return warning_about(self.faults.first); });

  py::class_<RowSlots, std::shared_ptr<RowSlots>>(module, "RowSlots")
      .def_static("of_cache",
                  [](TablePools tables, std::vector<PoolSpec> pools, bool evicts_by_frequency,
                     std::vector<Initializer> initializers, std::shared_ptr<RowSource> source) {
                    CacheSpec spec = {std::move(tables), std::move(pools), evicts_by_frequency,
                                      std::move(initializers)};
                    return owned_by_this_process<RowSlots>(std::make_unique<RowCache>(
                        std::move(spec), std::move(source), host_runtime()));
                  })
      .def_static(
          "of_store",
          [](std::shared_ptr<MemoryStore> store, std::vector<Initializer> initializers,
             const std::vector<int32_t>& unfilled_tables) {
            return owned_by_this_process<RowSlots>(std::make_unique<DirectSlots>(
                std::move(store), std::move(initializers), unfilled_tables, host_runtime()));
          })
      .def(
          "acquire",
          [](RowSlots& self, const Integers& indices, const Integers& offsets,
             std::vector<int32_t> feature_tables, std::vector<int64_t> batch_sizes,
             int64_t bounds_check_mode) {
            return self.acquire(to_request(indices, offsets, std::move(feature_tables),
                                           std::move(batch_sizes), bounds_mode(bounds_check_mode)));
          },
          Unlocked())
      .def(
          "prefetch",
          [](RowSlots& self, const Integers& indices, const Integers& offsets,
             std::vector<int32_t> feature_tables, std::vector<int64_t> batch_sizes) {
            self.prefetch(to_request(indices, offsets, std::move(feature_tables),
                                     std::move(batch_sizes), BoundsMode::kIgnore));
          },
          Unlocked())
      .def(
          "use",
          [](RowSlots& self, const Lease& lease, const std::string& written) {
            self.use(lease, {written.begin(), written.end()});
          },
          Unlocked())
      .def("is_current", &RowSlots::is_current)
      .def("set_initializers", &RowSlots::set_initializers, Unlocked())
      .def("discard_all", &RowSlots::discard_all, Unlocked())
      .def("write_back", &RowSlots::write_back, Unlocked())
      .def("wait", &RowSlots::wait, Unlocked())
      .def("stats", [](RowSlots& self) { return to_dict(self.stats()); });
}

void bind_tracker(py::module_& module) {
  py::class_<Retention>(module, "Retention").def(py::init<int64_t, int64_t, int64_t, int32_t>());

  py::class_<SavedCensus>(module, "Census")
      .def(py::init<int64_t, int64_t, RowsByStamp>())
      .def_static("take", &take_census, Unlocked())
      .def_readonly("horizon", &SavedCensus::horizon)
      .def_readonly("rows", &SavedCensus::rows)
      .def_readonly("by_stamp", &SavedCensus::by_stamp);

  py::class_<UsageTracker>(module, "UsageTracker")
      .def(py::init<const std::vector<std::optional<Retention>>&, std::shared_ptr<Store>>())
      .def("admit", &UsageTracker::admit, Unlocked())
      .def("count_step", &UsageTracker::count_step, Unlocked())
      .def("skip_to", &UsageTracker::skip_to, Unlocked())
      .def("resume", &UsageTracker::resume)
      .def("rows",
           [](const UsageTracker& self, int32_t table) { return self.census(table).rows(); })
      .def("census",
           [](const UsageTracker& self, int32_t table) { return self.census(table).save(); })
      .def(
          "read",
          [](UsageTracker& self, RowSlots& slots, int32_t table, uintptr_t ids, size_t count,
             uintptr_t packed) { copy_out(*self.read(slots, table, to_ids(ids, count)), packed); },
          Unlocked())
      .def(
          "write",
          [](UsageTracker& self, RowSlots& slots, int32_t table, uintptr_t ids, size_t count,
             uintptr_t packed, size_t row_bytes) {
            self.write(slots, table, to_rows(table, ids, count, packed, row_bytes));
          },
          Unlocked())
      .def(
          "erase",
          [](UsageTracker& self, RowSlots& slots, int32_t table, uintptr_t ids, size_t count) {
            self.erase(slots, table, to_ids(ids, count));
          },
          Unlocked());
  module.attr("STAMPS_PER_STEP") = kStampsPerStep;
  module.attr("MAX_HASHED_STEP") = kMaxHashedStep;
}

}  // namespace

void bind_cache(py::module_& module) {
  bind_error(module);
  py::class_<TablePools>(module, "TablePools")
      .def(py::init<std::vector<int64_t>, std::vector<int32_t>>());
  bind_memory_store(module);
  bind_slots(module);
  bind_tracker(module);
}

}  // namespace tbe
