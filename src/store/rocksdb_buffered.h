// A Database with write buffers in front of it, one for each partition.
//
// When they are full together, the fullest is written as a run, in the background. That one has
// about twice its share of the memory, so runs are larger and fewer than if all were written.
#pragma once

#include <array>
#include <future>

#include "store/rocksdb_database.h"

namespace tbe::store {

// The methods are those of a Store. Rows stay in memory until their run is in the database, so a
// failed write loses none. Its error is thrown by the next call that needs room.
class BufferedDatabase {
 public:
  BufferedDatabase(std::string store_path, const std::filesystem::path& folder, Database::Mode mode,
                   const std::shared_ptr<const Horizons>& horizons)
      : horizons_(horizons), database_(std::move(store_path), folder, mode, horizons) {}

  [[nodiscard]] const Database& database() const { return database_; }

  std::vector<uint8_t> read(Rows& rows) const;
  void write(const Rows& rows);
  void erase(const Keys& keys);
  std::vector<int64_t> list(int32_t table, uint64_t& cursor, size_t limit) const;

  // Saves all rows and the record in a new folder.
  void save(const std::string& record, const std::filesystem::path& folder);

 private:
  template <class Apply>
  void change(const Keys& keys, Apply&& apply);

  void prefetch(const RowKey& key) const;
  [[nodiscard]] const Change* latest_change(const RowKey& key) const;
  [[nodiscard]] size_t buffered_bytes() const;
  void start_writing(WriteBuffer& buffer);
  void finish_writing();

  std::shared_ptr<const Horizons> horizons_;
  Database database_;
  std::array<WriteBuffer, kPartitions> buffers_;
  WriteBuffer outgoing_;       // older than `buffers_`; being written, or its write has failed
  std::future<bool> writing_;  // whether it worked; the destructor waits for it
};

}  // namespace tbe::store
