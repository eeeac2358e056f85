#include "bindings/store.h"

#include <pybind11/stl.h>

#include <filesystem>

#include "bindings/arguments.h"
#include "cache/initializer.h"
#include "store/files.h"
#include "store/store.h"

namespace py = pybind11;

namespace tbe {
namespace {

using namespace cache;
using namespace store;

// Keeps the arrays alive for as long as a write in the background may reach them.
struct OwningArrayStore final : ArrayStore {
  py::object owner;
};

void bind_errors() {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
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
             size_t row_bytes) { self.write(*to_rows(table, ids, count, packed, row_bytes)); },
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

}  // namespace

void bind_store(py::module_& module) {
  bind_errors();
  bind_sources(module);
  bind_files(module);
}

}  // namespace tbe
