// Rows on their way between a cache and a store.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "core/portability.h"

namespace tbe::store {

struct Keys {
  std::vector<int32_t> tables;
  std::vector<int64_t> ids;  // never -1

  [[nodiscard]] size_t size() const { return ids.size(); }

  void add(int32_t table, int64_t id) {
    tables.push_back(table);
    ids.push_back(id);
  }
};

// Packed rows of one size: each is its weights followed by its states.
class Rows {
 public:
  Rows(Keys keys, size_t row_bytes)
      : keys_(std::move(keys)), row_bytes_(row_bytes), data_(new char[bytes()]) {}

  [[nodiscard]] const Keys& keys() const { return keys_; }
  [[nodiscard]] size_t size() const { return keys_.size(); }
  [[nodiscard]] size_t row_bytes() const { return row_bytes_; }
  [[nodiscard]] size_t bytes() const { return size() * row_bytes_; }
  [[nodiscard]] char* row(size_t index) { return data_.get() + index * row_bytes_; }
  [[nodiscard]] const char* row(size_t index) const { return data_.get() + index * row_bytes_; }

  // If it is set, the rows are still on their way from a device, and this must be called first.
  std::function<void()> await_contents;

 private:
  Keys keys_;
  size_t row_bytes_;
  std::unique_ptr<char[]> data_;
};

}  // namespace tbe::store
