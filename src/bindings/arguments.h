// How Python hands memory and ownership to the stores and the cache.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <tuple>

#include "core/slot_copy.h"
#include "store/rows.h"

namespace tbe {

using Unlocked = pybind11::call_guard<pybind11::gil_scoped_release>;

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

inline Columns to_columns(const ColumnList& list) {
  Columns result;
  for (const auto& [address, bytes, offset] : list) {
    result.columns.push_back({pointer<char>(address), bytes, offset});
  }
  return result;
}

inline std::vector<int64_t> to_ids(uintptr_t address, size_t count) {
  return {pointer<int64_t>(address), pointer<int64_t>(address) + count};
}

inline std::shared_ptr<store::Rows> to_rows(int32_t table, uintptr_t ids, size_t count,
                                            uintptr_t packed, size_t row_bytes) {
  auto rows = std::make_shared<store::Rows>(
      store::Keys{std::vector(count, table), to_ids(ids, count)}, row_bytes);
  std::copy_n(pointer<char>(packed), rows->bytes(), rows->row(0));
  return rows;
}

}  // namespace tbe
