// A filter is the file's first and last key, followed by words of 64 bits. A key sets five bits of
// one word. About one absent key in a hundred finds all five set.
#include "store/rocksdb_key_filter.h"

#include <algorithm>
#include <cstring>
#include <deque>

namespace tbe::store {
namespace {

constexpr const char* kFilterProperty = "tbe.filter";
constexpr size_t kKeysPerWord = 5;
constexpr size_t kHeaderBytes = 2 * RowKey::kBytes;

// The highest bits of a hash are the same throughout a partition.
size_t word_of(uint64_t hash, size_t words) { return (hash << kPartitionBits >> 32) * words >> 32; }

uint64_t bits_of(uint64_t hash) {
  uint64_t bits = 0;
  for (int shift = 0; shift < 30; shift += 6) bits |= uint64_t{1} << (hash >> shift & 63);
  return bits;
}

class FilterBuilder final : public rocksdb::TablePropertiesCollector {
 public:
  rocksdb::Status AddUserKey(const rocksdb::Slice& key, const rocksdb::Slice& /*value*/,
                             rocksdb::EntryType type, rocksdb::SequenceNumber /*sequence*/,
                             uint64_t /*file_size*/) override {
    if (type != rocksdb::kEntryPut || key.size() != RowKey::kBytes) return {};
    last_ = RowKey::decode(key.data());
    if (hashes_.empty()) first_ = last_;
    hashes_.push_back(last_.hash());
    return {};
  }

  rocksdb::Status Finish(rocksdb::UserCollectedProperties* properties) override {
    std::vector<uint64_t> words(hashes_.size() / kKeysPerWord + 1);
    for (const uint64_t hash : hashes_) words[word_of(hash, words.size())] |= bits_of(hash);
    hashes_.clear();
    std::string& filter = (*properties)[kFilterProperty];
    filter.append(first_.encode().data(), RowKey::kBytes);
    filter.append(last_.encode().data(), RowKey::kBytes);
    filter.append(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(uint64_t));
    return {};
  }

  [[nodiscard]] rocksdb::UserCollectedProperties GetReadableProperties() const override {
    return {};
  }
  [[nodiscard]] const char* Name() const override { return "tbe.FilterBuilder"; }

 private:
  RowKey first_;
  RowKey last_;
  std::deque<uint64_t> hashes_;
};

struct FilterBuilderFactory final : rocksdb::TablePropertiesCollectorFactory {
  rocksdb::TablePropertiesCollector* CreateTablePropertiesCollector(Context /*context*/) override {
    return new FilterBuilder;
  }
  [[nodiscard]] const char* Name() const override { return "tbe.FilterBuilder"; }
};

// Empty if the file has none.
std::string_view filter_of(const rocksdb::TableProperties& file) {
  const auto property = file.user_collected_properties.find(kFilterProperty);
  if (property == file.user_collected_properties.end()) return {};
  return property->second;
}

}  // namespace

std::shared_ptr<rocksdb::TablePropertiesCollectorFactory> make_key_filter_builder() {
  return std::make_shared<FilterBuilderFactory>();
}

std::vector<uint8_t> may_have_rows(const rocksdb::TablePropertiesCollection& files,
                                   const std::vector<RowKey>& keys) {
  std::vector<uint64_t> hashes(keys.size());
  std::vector<uint64_t> bits(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    hashes[i] = keys[i].hash();
    bits[i] = bits_of(hashes[i]);
  }
  std::vector<uint8_t> flags(keys.size());
  for (const auto& [path, file] : files) {
    const std::string_view filter = filter_of(*file);
    if (filter.size() < kHeaderBytes + sizeof(uint64_t)) {
      flags.assign(keys.size(), 1);
      break;
    }
    const RowKey first = RowKey::decode(&filter[0]);
    const RowKey last = RowKey::decode(&filter[RowKey::kBytes]);
    const char* words = &filter[kHeaderBytes];
    const size_t count = (filter.size() - kHeaderBytes) / sizeof(uint64_t);
    const size_t begin = std::lower_bound(keys.begin(), keys.end(), first) - keys.begin();
    const size_t end = std::upper_bound(keys.begin(), keys.end(), last) - keys.begin();
    for (size_t i = begin; i < end; ++i) {  // without a branch, so that the cache misses overlap
      uint64_t word = 0;
      std::memcpy(&word, words + word_of(hashes[i], count) * sizeof word, sizeof word);
      flags[i] |= static_cast<uint8_t>((word & bits[i]) == bits[i]);
    }
  }
  return flags;
}

}  // namespace tbe::store
