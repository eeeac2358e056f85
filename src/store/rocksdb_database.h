// One open RocksDB database of rows: a flush, or a working copy.
//
// Changes arrive as runs, which are sorted files that RocksDB ingests. So its log and its write
// buffers stay empty. A small database has all in its default column family. A large one is split:
// its rows lie in partitions, a column family each, so that a merge copies only a part of them.
#pragma once

#include <rocksdb/db.h>

#include <filesystem>
#include <functional>

#include "store/rocksdb_merger.h"
#include "store/store.h"
#include "store/write_buffer.h"

namespace tbe::store {

// Errors are StoreErrors, and a call that failed can be repeated. While one thread is in add_run,
// another may use the const methods.
class Database {
 public:
  enum class Mode : uint8_t { kRead, kWrite, kCreate };

  // A key, and its place among the rows that are being read.
  struct Wanted {
    RowKey key;
    size_t index;
  };

  // Errors name `store_path`.
  Database(std::string store_path, const std::filesystem::path& folder, Mode mode,
           std::shared_ptr<const Horizons> horizons);

  // Fills in those of the wanted rows that exist, and sets their flags.
  void read(const std::vector<Wanted>& wanted, Rows& rows, std::vector<uint8_t>& found) const;

  // Calls `visit` with each id of first's table from there on, and its row, until it returns false.
  void scan(const RowKey& first,
            const std::function<bool(uint64_t id, std::string_view row)>& visit) const;

  // Empty if there is none.
  [[nodiscard]] std::string record() const;

  void verify_checksums() const;

  // Whether it is split, or must be before it takes so many more bytes.
  [[nodiscard]] bool needs_partitions_for(size_t bytes) const;

  // Moves the rows to partitions, unless they are there.
  void split();

  // For a split database. The changes are of one partition, and their keys distinct.
  void add_run(std::vector<Change> changes);

  // Adds a last run and saves all in a new folder. A split database takes no changes here.
  void save(std::vector<Change> changes, const std::string& record,
            const std::filesystem::path& folder);

  // Copies a row that was found to its place.
  void deliver(std::string_view row, size_t index, Rows& rows, std::vector<uint8_t>& found) const;

  [[noreturn]] void damaged(const std::string& how) const;

 private:
  class RunFile;
  using Family = rocksdb::ColumnFamilyHandle;

  void check(const rocksdb::Status& status, const char* action) const;
  [[nodiscard]] Family* family_of(size_t partition) const;
  void drop_unknown_keys(size_t partition, std::vector<Wanted>& wanted) const;
  void read_some(const Wanted* wanted, size_t count, Rows& rows, std::vector<uint8_t>& found) const;
  void watch_families();

  std::string store_path_;
  std::filesystem::path folder_;
  rocksdb::Options options_;
  rocksdb::Options partition_options_;
  bool is_split_ = false;

  // Each needs those before it.
  std::unique_ptr<rocksdb::DB> db_;
  std::vector<std::unique_ptr<Family>> partitions_;
  std::unique_ptr<Merger> merger_;  // unless it is only read
};

}  // namespace tbe::store
