#include "store/store.h"

#include <dlfcn.h>

#include <algorithm>

#include "core/errors.h"
#include "siblings.h"

namespace tbe::store {

std::vector<uint8_t> ArrayStore::read(Rows& rows) {
  const Keys& keys = rows.keys();
  for (size_t i = 0; i < rows.size(); ++i) tables_[keys.tables[i]].pack(keys.ids[i], rows.row(i));
  std::vector<uint8_t> found(rows.size(), 1);
  return found;
}

void ArrayStore::write(const Rows& rows) {
  const Keys& keys = rows.keys();
  for (size_t i = 0; i < rows.size(); ++i) tables_[keys.tables[i]].unpack(rows.row(i), keys.ids[i]);
}

void Store::copy_rows_from(Store& source, const std::vector<size_t>& row_bytes) {
  constexpr size_t kBytesAtOnce = size_t{16} << 20;
  for (size_t index = 0; index < row_bytes.size(); ++index) {
    const auto table = static_cast<int32_t>(index);
    if (row_bytes[table] == 0) continue;
    const size_t limit = divide_up(kBytesAtOnce, row_bytes[table]);
    uint64_t cursor = 0;
    for (std::vector<int64_t> ids; !(ids = source.list(table, cursor, limit)).empty();) {
      Rows rows({std::vector(ids.size(), table), ids}, row_bytes[table]);
      const auto found = source.read(rows);
      if (std::count(found.begin(), found.end(), 0) > 0) {
        throw StoreError(concatenate("the store lists rows of table ", table, " that it lacks"));
      }
      write(rows);
    }
  }
}

bool was_built_with_rocksdb() { return TBE_WITH_ROCKSDB; }

// In a library of its own, so that all else works where RocksDB is missing.
std::unique_ptr<Store> open_rocksdb_store(const std::string& directory, Access access) {
  constexpr const char* kAlternative = ". backend_type=BackendType.DRAM needs no RocksDB.";
  if (!was_built_with_rocksdb()) {
    throw std::runtime_error(
        concatenate("torch-tbe was built without RocksDB. Install it (Debian and Ubuntu: apt "
                    "install librocksdb-dev), then build and install torch-tbe again",
                    kAlternative));
  }
  void* library = open_sibling_library("libtbe_rocksdb.so");
  if (library == nullptr) {
    throw std::runtime_error(
        concatenate("RocksDB cannot be loaded (", dlerror(),
                    "). Install that version of it, or install any (Debian and Ubuntu: apt install "
                    "librocksdb-dev) and build torch-tbe from source",
                    kAlternative));
  }
  using Open = Store* (*)(const std::string&, Access);
  return std::unique_ptr<Store>(
      reinterpret_cast<Open>(dlsym(library, "tbe_open_rocksdb_store"))(directory, access));
}

}  // namespace tbe::store
