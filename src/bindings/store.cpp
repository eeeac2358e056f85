#include "bindings/store.h"

#include <pybind11/stl.h>
#include <unistd.h>

#include <filesystem>
#include <tuple>

#include "backends.h"
#include "cache/row_cache.h"
#include "core/faults.h"
#include "store/files.h"

namespace py = pybind11;

namespace tbe {
namespace {

using namespace cache;
using namespace store;
using Unlocked = py::call_guard<py::gil_scoped_release>;

template <class T>
T* pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// A forked child has none of the threads that a destructor waits for, and the files are not its.
template <class T>
std::shared_ptr<T> owned_by_this_process(std::unique_ptr<T> object) {
  return {object.release(), [owner = getpid()](T* each) {
            if (getpid() == owner) delete each;
          }};
}

// Address, bytes per row, and offset in a packed row.
using ColumnList = std::vector<std::tuple<uintptr_t, size_t, size_t>>;

Columns to_columns(const ColumnList& list) {
  Columns result;
  for (const auto& [address, bytes, offset] : list) {
    result.columns.push_back({pointer<char>(address), bytes, offset});
  }
  return result;
}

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

std::vector<int64_t> to_ids(uintptr_t address, size_t count) {
  return {pointer<int64_t>(address), pointer<int64_t>(address) + count};
}

// Never freed: a cache may outlive static objects.
Runtime& host_runtime() {
  static Runtime* const runtime = runtime_factory()(std::nullopt).release();
  return *runtime;
}

// The slots lie on that GPU or, without one, on the host. `ids` may be 0.
PoolSpec make_pool(int64_t capacity, int64_t limit, size_t row_bytes, const ColumnList& columns,
                   uintptr_t ids, std::optional<int> gpu) {
  const auto copy = [gpu](const SlotCopy& rows) {
    const Backend& backend = gpu ? backend_for_cuda_tensors() : backend_for_cpu_tensors();
    backend.copy_slots(rows, *runtime_factory()(gpu));
  };
  return {capacity, limit, row_bytes, {to_columns(columns), pointer<int64_t>(ids), copy}};
}

// Keeps the arrays alive for as long as a write in the background may reach them.
struct OwningArrayStore final : ArrayStore {
  py::object owner;
};

void bind_errors(py::module_& module) {
  // Never freed: a translator may run as late as the interpreter does.
  static PyObject* const cache_full = py::exception<CacheFull>(module, "CacheFull").release().ptr();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const CacheFull& error) {
      PyErr_SetObject(cache_full, py::make_tuple(error.pool, error.slots_needed).ptr());
    } catch (const StoreError& error) {
      PyErr_SetObject(PyExc_OSError,
                      py::bytes(error.what()).attr("decode")("utf-8", "replace").ptr());
    } catch (const std::filesystem::filesystem_error& error) {
      errno = error.code().value();
      PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
    }
  });
}

void bind_sources(py::module_& module) {
  const py::class_<RowSource, std::shared_ptr<RowSource>> source(module, "RowSource");

  py::class_<OwningArrayStore, RowSource, std::shared_ptr<OwningArrayStore>>(module, "ArrayStore")
      .def(py::init<>())
      .def("bind",
           [](OwningArrayStore& self, const std::vector<ColumnList>& tables, py::object owner) {
             std::vector<Columns> columns;
             columns.reserve(tables.size());
             for (const ColumnList& table : tables) columns.push_back(to_columns(table));
             self.bind(std::move(columns));
             self.owner = std::move(owner);
           });

  py::class_<Store, RowSource, std::shared_ptr<Store>>(module, "Store")
      .def_static("in_memory", [] { return owned_by_this_process(make_memory_store()); })
      .def_static(
          "on_disk",
          [](const std::string& directory, bool read_only) {
            const Access access = read_only ? Access::kReadOnly : Access::kReadWrite;
            return owned_by_this_process(open_rocksdb_store(directory, access));
          },
          Unlocked())
      .def(
          "list_ids",
          [](Store& self, int32_t table, uint64_t cursor, uintptr_t target, size_t limit) {
            const std::vector<int64_t> ids = self.list(table, cursor, limit);
            std::copy(ids.begin(), ids.end(), pointer<int64_t>(target));
            return std::pair(ids.size(), cursor);
          },
          Unlocked())
      .def(
          "write_rows",
          [](Store& self, int32_t table, uintptr_t ids, size_t count, uintptr_t packed,
             size_t row_bytes) {
            Rows rows({std::vector(count, table), to_ids(ids, count)}, row_bytes);
            std::copy_n(pointer<char>(packed), rows.bytes(), rows.row(0));
            self.write(rows);
          },
          Unlocked())
      .def("set_horizon", &Store::set_horizon)
      .def("copy_rows_from", &Store::copy_rows_from, Unlocked())
      .def("make_draft", [](Store& self) { return owned_by_this_process(self.make_draft()); })
      .def("swap_rows", &Store::swap_rows)
      .def("commit", &Store::commit, Unlocked())
      .def("has_uncommitted_rows", &Store::has_uncommitted_rows)
      .def("commits", &Store::commits)
      .def("go_to", &Store::go_to, Unlocked())
      .def("keep_only", &Store::keep_only, Unlocked())
      .def("withdraw", &Store::withdraw, Unlocked())
      .def("close", &Store::close, Unlocked());

  py::class_<Initializer>(module, "Initializer")
      .def(py::init([](uint64_t key, int32_t dim, const std::string& precision, float lower,
                       float upper, const std::string& blank) {
        const DType narrow = precision == "fp16" ? DType::kFloat16 : DType::kBFloat16;
        return Initializer{key,   dim,   precision == "fp32" ? DType::kFloat32 : narrow,
                           lower, upper, blank};
      }));
}

// Paths come as bytes, since a file's name need not be valid text.
void bind_files(py::module_& module) {
  module.def("sync", [](const std::string& path) { store::sync(path); }, Unlocked());
  module.def("create_durably", [](const std::string& directory) { create_durably(directory); });
  module.def("replace_durably",
             [](const std::string& file, const std::string& text) { replace_durably(file, text); });
}

py::dict to_dict(const CacheStats& stats) {
  using py::arg;
  return py::dict(arg("lookups") = stats.lookups, arg("misses") = stats.misses,
                  arg("evictions") = stats.evictions, arg("rows_read") = stats.rows_read,
                  arg("bytes_read") = stats.bytes_read, arg("rows_written") = stats.rows_written,
                  arg("bytes_written") = stats.bytes_written,
                  arg("cached_rows") = stats.cached_rows, arg("pinned_rows") = stats.pinned_rows);
}

void bind_cache(py::module_& module) {
  py::class_<PoolSpec>(module, "Pool").def(py::init(&make_pool));

  py::class_<Lease, std::shared_ptr<Lease>>(module, "Lease", py::buffer_protocol())
      .def_buffer([](Lease& self) { return py::buffer_info(self.indices.get(), self.size); })
      .def_property_readonly("faults", [](const Lease& self) { return self.faults.count; })
      .def_property_readonly("warning",
                             [](const Lease& self) { return warning_about(self.faults.first); });

  py::class_<RowCache, std::shared_ptr<RowCache>>(module, "RowCache")
      .def(py::init([](std::vector<int64_t> table_rows, std::vector<int32_t> table_pools,
                       std::vector<PoolSpec> pools, bool evicts_by_frequency,
                       std::vector<Initializer> initializers, std::shared_ptr<RowSource> source) {
        CacheSpec spec = {std::move(table_rows), std::move(table_pools), std::move(pools),
                          evicts_by_frequency, std::move(initializers)};
        return owned_by_this_process(
            std::make_unique<RowCache>(std::move(spec), std::move(source), host_runtime()));
      }))
      .def(
          "acquire",
          [](RowCache& self, const Integers& indices, const Integers& offsets,
             std::vector<int32_t> feature_tables, std::vector<int64_t> batch_sizes,
             int64_t bounds_check_mode) {
            return self.acquire(to_request(indices, offsets, std::move(feature_tables),
                                           std::move(batch_sizes), bounds_mode(bounds_check_mode)));
          },
          Unlocked())
      .def(
          "prefetch",
          [](RowCache& self, const Integers& indices, const Integers& offsets,
             std::vector<int32_t> feature_tables, std::vector<int64_t> batch_sizes) {
            self.prefetch(to_request(indices, offsets, std::move(feature_tables),
                                     std::move(batch_sizes), BoundsMode::kIgnore));
          },
          Unlocked())
      .def(
          "use",
          [](RowCache& self, const Lease& lease, const std::string& written) {
            self.use(lease, {written.begin(), written.end()});
          },
          Unlocked())
      .def("is_current", &RowCache::is_current)
      .def(
          "read",
          [](RowCache& self, int32_t table, uintptr_t ids, size_t count, uintptr_t packed) {
            const auto rows = self.read(table, to_ids(ids, count));
            std::copy_n(rows->row(0), rows->bytes(), pointer<char>(packed));
          },
          Unlocked())
      .def(
          "write",
          [](RowCache& self, int32_t table, uintptr_t ids, size_t count, uintptr_t packed) {
            self.write(table, to_ids(ids, count), pointer<char>(packed));
          },
          Unlocked())
      .def(
          "erase",
          [](RowCache& self, int32_t table, uintptr_t ids, size_t count, Store& store) {
            self.erase(table, to_ids(ids, count), store);
          },
          Unlocked())
      .def("set_initializers", &RowCache::set_initializers, Unlocked())
      .def("discard_all", &RowCache::discard_all, Unlocked())
      .def(
          "write_back", [](RowCache& self) { self.write_back(); }, Unlocked())
      .def("wait", &RowCache::wait, Unlocked())
      .def("stats", [](RowCache& self) { return to_dict(self.stats()); });
}

}  // namespace

void bind_store(py::module_& module) {
  bind_errors(module);
  bind_sources(module);
  bind_files(module);
  bind_cache(module);
}

}  // namespace tbe
