// A store in host memory. It ends with its process, so it has no commits.
#include <cstring>
#include <limits>
#include <unordered_map>

#include "core/errors.h"
#include "host/id_index.h"
#include "store/store.h"

namespace tbe::store {
namespace {

// One table. A row keeps its place until it is erased, so that places can serve as cursors.
class HashTable {
 public:
  explicit HashTable(size_t row_bytes)
      : row_bytes_(row_bytes), rows_per_block_(divide_up(kBlockBytes, row_bytes)) {}

  [[nodiscard]] char* find(int64_t id) {
    const int32_t place = index_.find(id);
    return place == host::IdIndex::kNone ? nullptr : at(place);
  }

  char* add(int64_t id) {
    if (free_.empty()) add_place();
    const int32_t place = free_.back();
    index_.insert(id, place);
    free_.pop_back();
    ids_[place] = id;
    return at(place);
  }

  void erase(int64_t id) {
    const int32_t place = index_.find(id);
    if (place == host::IdIndex::kNone) return;
    free_.push_back(place);
    index_.erase(id);
    ids_[place] = kUnused;
  }

  std::vector<int64_t> list(uint64_t& cursor, size_t limit) const {
    std::vector<int64_t> ids;
    for (; cursor < ids_.size() && ids.size() < limit; ++cursor) {
      if (ids_[cursor] != kUnused) ids.push_back(ids_[cursor]);
    }
    return ids;
  }

 private:
  static constexpr size_t kBlockBytes = size_t{256} << 10;
  static constexpr size_t kMaxPlaces = std::numeric_limits<int32_t>::max() - 1;
  static constexpr int64_t kUnused = -1;

  [[nodiscard]] char* at(size_t place) {
    return blocks_[place / rows_per_block_].data() + place % rows_per_block_ * row_bytes_;
  }

  void add_place() {
    if (ids_.size() == kMaxPlaces) {
      throw StoreError(concatenate("a table in memory holds at most ", kMaxPlaces, " rows"));
    }
    // The first block grows with its rows, so that a small table stays small.
    if (ids_.size() == blocks_.size() * rows_per_block_) {
      blocks_.emplace_back((blocks_.empty() ? 1 : rows_per_block_) * row_bytes_);
    } else if (blocks_.size() == 1 && blocks_[0].size() == ids_.size() * row_bytes_) {
      blocks_[0].resize(lesser(2 * ids_.size(), rows_per_block_) * row_bytes_);
    }
    ids_.push_back(kUnused);
    free_.push_back(static_cast<int32_t>(ids_.size() - 1));
  }

  size_t row_bytes_;
  size_t rows_per_block_;
  host::IdIndex index_;
  std::vector<std::vector<char>> blocks_;
  std::vector<int64_t> ids_;  // by place
  std::vector<int32_t> free_;
};

class MemoryStore final : public Store {
 public:
  std::vector<uint8_t> read(Rows& rows) override {
    std::vector<uint8_t> found(rows.size());
    for (size_t i = 0; i < rows.size(); ++i) {
      HashTable* table = find(rows.keys().tables[i]);
      const char* row = table == nullptr ? nullptr : table->find(rows.keys().ids[i]);
      if (row == nullptr) continue;
      std::memcpy(rows.row(i), row, rows.row_bytes());
      found[i] = 1;
    }
    return found;
  }

  void write(const Rows& rows) override {
    for (size_t i = 0; i < rows.size(); ++i) {
      HashTable& table = tables_.try_emplace(rows.keys().tables[i], rows.row_bytes()).first->second;
      char* row = table.find(rows.keys().ids[i]);
      if (row == nullptr) row = table.add(rows.keys().ids[i]);
      std::memcpy(row, rows.row(i), rows.row_bytes());
    }
  }

  void erase(const Keys& keys) override {
    for (size_t i = 0; i < keys.size(); ++i) {
      if (HashTable* table = find(keys.tables[i])) table->erase(keys.ids[i]);
    }
  }

  std::vector<int64_t> list(int32_t table, uint64_t& cursor, size_t limit) override {
    const HashTable* rows = find(table);
    return rows == nullptr ? std::vector<int64_t>() : rows->list(cursor, limit);
  }

  std::unique_ptr<Store> make_draft() override { return make_memory_store(); }

  void swap_rows(Store& draft) override { tables_.swap(dynamic_cast<MemoryStore&>(draft).tables_); }

  void close() override { tables_.clear(); }

 private:
  HashTable* find(int32_t table) {
    const auto found = tables_.find(table);
    return found == tables_.end() ? nullptr : &found->second;
  }

  std::unordered_map<int32_t, HashTable> tables_;
};

}  // namespace

std::unique_ptr<Store> make_memory_store() { return std::make_unique<MemoryStore>(); }

}  // namespace tbe::store
