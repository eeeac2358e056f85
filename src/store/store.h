// Where rows live when they are not in the cache. No store may be used by two threads at once.
#pragma once

#include <stdexcept>
#include <string>

#include "core/slot_copy.h"
#include "store/horizons.h"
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
//
// A commit is a state that outlasts a crash. Making one leaves the earlier ones in place, so that
// several stores can go back to the newest state that all of them have reached.
class TBE_EXPORT Store : public RowSource {
 public:
  virtual void erase(const Keys& keys) = 0;

  // From now on `list` leaves out the rows that are gone. `read` may find them until their room has
  // been reclaimed. It may be called while another thread uses the store.
  void set_horizon(int32_t table, int64_t horizon) { horizons_->set(table, horizon); }

  // Up to `limit` ids of a table, none at its end. `cursor` starts at 0 and is moved on; rows may
  // be written and erased between calls.
  virtual std::vector<int64_t> list(int32_t table, uint64_t& cursor, size_t limit) = 0;

  // Fills an empty store with the rows of `source`, which has no uncommitted changes. Table t has
  // rows of row_bytes[t], or none if that is 0.
  virtual void copy_rows_from(Store& source, const std::vector<size_t>& row_bytes);

  // An empty store whose commits count among this one's. There may be one at a time.
  virtual std::unique_ptr<Store> make_draft() = 0;

  // Exchanges all rows and horizons with a draft of this store. It cannot fail.
  virtual void swap_rows(Store& draft) = 0;

  // Drops what was not committed, and frees the store's memory, files and locks.
  virtual void close() = 0;

  // The rest does nothing in a store that ends with its process.

  // Saves the rows and `metadata` all at once, and returns the number of the commit.
  virtual uint64_t commit(const std::string& /*metadata*/) { return 0; }
  [[nodiscard]] virtual bool has_uncommitted_rows() const { return false; }

  // The numbers of the commits, the newest first.
  [[nodiscard]] virtual std::vector<uint64_t> commits() const { return {}; }

  // Takes the rows of that commit, and returns its metadata. A store that has commits needs this
  // call before any other.
  virtual std::string go_to(uint64_t /*commit*/) { return {}; }

  // These two cannot fail: a commit that cannot be deleted only takes room.
  virtual void keep_only(uint64_t /*commit*/) {}
  virtual void withdraw(uint64_t /*commit*/) {}

 protected:
  std::shared_ptr<Horizons> horizons_ = std::make_shared<Horizons>();
};

enum class Access : uint8_t {
  kReadWrite,  // makes the directory if it is missing; one user at a time
  kReadOnly,   // changes no file, takes no lock, and checks every block in go_to
};

// Throws std::runtime_error, saying how to get RocksDB, if it is not there.
TBE_EXPORT std::unique_ptr<Store> open_rocksdb_store(const std::string& directory, Access access);

TBE_EXPORT bool was_built_with_rocksdb();

}  // namespace tbe::store
