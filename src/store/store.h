// Where rows live when they are not in the cache. No store may be used by two threads at once.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>

#include "core/slot_copy.h"
#include "store/rows.h"

namespace tbe::store {

// A file could not be read or written, or is damaged.
class TBE_EXPORT StoreError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// All that a cache asks of what lies behind it.
class TBE_EXPORT RowSource {
 public:
  virtual ~RowSource() = default;

  // Fills in the rows that exist, and returns a flag for each that says so.
  virtual std::vector<uint8_t> read(Rows& rows) = 0;

  // Of equal keys, the last counts.
  virtual void write(const Rows& rows) = 0;
};

// Tables whose rows all exist, in host memory that the caller owns.
class TBE_EXPORT ArrayStore : public RowSource {
 public:
  void bind(std::vector<Columns> tables) { tables_ = std::move(tables); }

  std::vector<uint8_t> read(Rows& rows) override;
  void write(const Rows& rows) override;

 private:
  std::vector<Columns> tables_;
};

// Tables of which only some rows exist.
class TBE_EXPORT Store : public RowSource {
 public:
  virtual void erase(const Keys& keys) = 0;

  // Up to `limit` ids of a table, none at its end. `cursor` starts at 0 and is moved on; rows may
  // be written and erased between calls.
  virtual std::vector<int64_t> list(int32_t table, uint64_t& cursor, size_t limit) = 0;

  // Makes the rows and `metadata` what a crash goes back to, all at once.
  virtual void commit(const std::string& metadata) = 0;

  // Of the last commit, if there was one.
  [[nodiscard]] virtual std::optional<std::string> metadata() const = 0;

  // Takes the rows of `source`, which has no uncommitted changes, in place of its own. Table t has
  // rows of row_bytes[t].
  virtual void replace_with(Store& source, const std::vector<size_t>& row_bytes) = 0;

  // Drops what was not committed, and frees the store's memory, files and locks.
  virtual void close() = 0;

 protected:
  void copy_rows_from(Store& source, const std::vector<size_t>& row_bytes);
};

TBE_EXPORT std::unique_ptr<Store> make_memory_store();

enum class Access : uint8_t {
  kReadWrite,  // makes the directory if it is missing; one user at a time
  kReadOnly,   // changes no file, takes no lock, and first checks every block
};

// Throws std::runtime_error, saying how to get RocksDB, if it is not there.
TBE_EXPORT std::unique_ptr<Store> open_rocksdb_store(const std::string& directory, Access access);

TBE_EXPORT bool was_built_with_rocksdb();

}  // namespace tbe::store
