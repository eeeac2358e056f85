#include "bindings/serving.h"

#include <pybind11/stl.h>

#include "backends.h"
#include "bindings/arguments.h"
#include "serving/checksums.h"
#include "serving/convert.h"
#include "serving/file.h"

namespace py = pybind11;

namespace tbe {
namespace {

using namespace serving;

// Calls `body` with a team of torch's threads.
template <class Body>
auto with_team(Body&& body) {
  const auto runtime = runtime_factory()(std::nullopt);
  return body(host::Team(*runtime, runtime->thread_count()));
}

}  // namespace

void bind_serving(py::module_& module) {
  module.attr("SERVED_FORMAT_VERSION") = kFormatVersion;
  module.attr("SERVED_MAGIC") = py::bytes(kMagic);
  module.attr("CHECKED_BLOCK_BYTES") = kBlockBytes;
  module.attr("MAX_INDEXED_IDS") = kMaxIndexedIds;
  module.def("count_blocks", &count_blocks);
  module.def("packed_row_bytes", [](int64_t type, int dim) { return row_type(type, dim).stride; });
  module.def(
      "open_served_file",
      [](uintptr_t file, size_t bytes, uintptr_t is_checked) {
        open_file({pointer<char>(file), bytes}, pointer<uint8_t>(is_checked));
      },
      Unlocked());
  module.def(
      "verify_served_file",
      [](uintptr_t file, size_t bytes, uintptr_t is_checked, int64_t begin, int64_t end) {
        verify_file({pointer<char>(file), bytes}, pointer<uint8_t>(is_checked), begin, end);
      },
      Unlocked());
  module.def(
      "pack_rows",
      [](uintptr_t values, int64_t count, int dim, int64_t type, uintptr_t packed) {
        RowArray target = row_type(type, dim);
        target.base = pointer<char>(packed);
        return with_team([&](const host::Team& team) {
          return pack_rows(pointer<float>(values), count, dim, target, team);
        });
      },
      Unlocked());
  module.def(
      "build_index",
      [](uintptr_t ids, int64_t count, uintptr_t entries) {
        build_index(pointer<int64_t>(ids), count, pointer<uint32_t>(entries));
      },
      Unlocked());
  module.def(
      "checksum_pieces",
      [](uintptr_t data, int64_t bytes, int64_t piece_bytes, std::optional<int64_t> first_word,
         uintptr_t sums) {
        with_team([&](const host::Team& team) {
          checksum_pieces(pointer<char>(data), bytes, piece_bytes, first_word,
                          pointer<uint64_t>(sums), team);
        });
      },
      Unlocked());
}

}  // namespace tbe
