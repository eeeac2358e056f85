#include "store/rocksdb_garbage.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <queue>
#include <unordered_set>

#include "store/row_key.h"

namespace tbe::store {
namespace {

constexpr const char* kSampleProperty = "tbe.sample";
constexpr size_t kRowsPerSample = 512;
constexpr double kRowsPerEstimate = 1024;  // of all files together; more would only take time
constexpr size_t kBytesBesideRow = 28;     // its key, and its part of the index and the filters

// As it lies in a file, little-endian.
struct SampledRow {
  uint64_t hash;
  uint32_t table;
  uint32_t row_bytes;
  char stamp[8];  // the row's last bytes

  [[nodiscard]] double bytes() const { return static_cast<double>(row_bytes + kBytesBesideRow); }

  // From 0 to 1. The highest bits of a hash are the same throughout a partition.
  [[nodiscard]] double lot() const {
    return static_cast<double>(hash << kPartitionBits >> 11) * 0x1p-53;
  }

  // A sample has the rows of lowest rank. A row twice as large is twice as likely to be among them.
  [[nodiscard]] double rank() const { return lot() / bytes(); }

  bool operator<(const SampledRow& other) const { return rank() < other.rank(); }
};

class Sampler final : public rocksdb::TablePropertiesCollector {
 public:
  rocksdb::Status AddUserKey(const rocksdb::Slice& key, const rocksdb::Slice& value,
                             rocksdb::EntryType type, rocksdb::SequenceNumber /*sequence*/,
                             uint64_t /*file_size*/) override {
    if (type != rocksdb::kEntryPut || key.size() != RowKey::kBytes) return {};
    const RowKey row_key = RowKey::decode(key.data());
    SampledRow row = {row_key.hash(), row_key.table, static_cast<uint32_t>(value.size()), {}};
    if (row.lot() >= highest_rank_ * row.bytes()) return {};
    if (rows_.size() == kRowsPerSample) rows_.pop();
    if (value.size() >= sizeof row.stamp) {
      std::memcpy(row.stamp, value.data() + value.size() - sizeof row.stamp, sizeof row.stamp);
    }
    rows_.push(row);
    if (rows_.size() == kRowsPerSample) highest_rank_ = rows_.top().rank();
    return {};
  }

  // The highest rank comes first.
  rocksdb::Status Finish(rocksdb::UserCollectedProperties* properties) override {
    std::string& sample = (*properties)[kSampleProperty];
    for (; !rows_.empty(); rows_.pop()) {
      sample.append(reinterpret_cast<const char*>(&rows_.top()), sizeof(SampledRow));
    }
    return {};
  }

  [[nodiscard]] rocksdb::UserCollectedProperties GetReadableProperties() const override {
    return {};
  }
  [[nodiscard]] const char* Name() const override { return "tbe.Sampler"; }

 private:
  std::priority_queue<SampledRow> rows_;
  double highest_rank_ = 1;  // that a row can have and be taken
};

struct SamplerFactory final : rocksdb::TablePropertiesCollectorFactory {
  rocksdb::TablePropertiesCollector* CreateTablePropertiesCollector(Context /*context*/) override {
    return new Sampler;
  }
  [[nodiscard]] const char* Name() const override { return "tbe.Sampler"; }
};

std::vector<SampledRow> sample_of(const rocksdb::TableProperties& file) {
  const auto property = file.user_collected_properties.find(kSampleProperty);
  if (property == file.user_collected_properties.end()) return {};
  std::vector<SampledRow> rows(property->second.size() / sizeof(SampledRow));
  property->second.copy(reinterpret_cast<char*>(rows.data()), rows.size() * sizeof(SampledRow));
  return rows;
}

// Serves one thread of one merge.
class GoneRowFilter final : public rocksdb::CompactionFilter {
 public:
  explicit GoneRowFilter(std::shared_ptr<const Horizons> horizons)
      : horizons_(std::move(horizons)) {}

  bool Filter(int /*level*/, const rocksdb::Slice& key, const rocksdb::Slice& value,
              std::string* /*new_value*/, bool* /*value_changed*/) const override {
    if (key.size() != RowKey::kBytes) return false;
    if (const int64_t table = RowKey::decode(key.data()).table; table != table_) {
      table_ = table;
      horizon_ = horizons_->of(table);
    }
    return is_gone(value.data(), value.size(), horizon_);
  }

  [[nodiscard]] const char* Name() const override { return "tbe.GoneRowFilter"; }

 private:
  std::shared_ptr<const Horizons> horizons_;
  mutable int64_t table_ = -1;  // of the last row, since asking for a horizon takes a lock
  mutable int64_t horizon_ = kNoHorizon;
};

struct GoneRowFilterFactory final : rocksdb::CompactionFilterFactory {
  std::unique_ptr<rocksdb::CompactionFilter> CreateCompactionFilter(
      const rocksdb::CompactionFilter::Context& /*context*/) override {
    return std::make_unique<GoneRowFilter>(horizons);
  }
  [[nodiscard]] const char* Name() const override { return "tbe.GoneRowFilter"; }

  std::shared_ptr<const Horizons> horizons;
};

}  // namespace

std::shared_ptr<rocksdb::TablePropertiesCollectorFactory> make_sampler() {
  return std::make_shared<SamplerFactory>();
}

double live_share(const std::vector<const rocksdb::TableProperties*>& files,
                  const Horizons& horizons) {
  // Every row whose rank is below `limit` is in its file's sample.
  double limit = std::numeric_limits<double>::infinity();
  std::vector<std::vector<SampledRow>> samples;
  uint64_t bytes = 1;
  uint64_t entries = 0;
  uint64_t deletions = 0;
  for (const rocksdb::TableProperties* file : files) {
    const std::vector<SampledRow>& sample = samples.emplace_back(sample_of(*file));
    if (sample.size() == kRowsPerSample) limit = std::min(limit, sample.front().rank());
    entries += file->num_entries;
    deletions += file->num_deletions;
    bytes += file->raw_value_size + file->num_entries * kBytesBesideRow;
  }
  limit = std::min(limit, kRowsPerEstimate / static_cast<double>(bytes));

  double all = 0;
  double live = 0;
  std::unordered_set<uint64_t> seen;
  for (const std::vector<SampledRow>& sample : samples) {
    for (auto row = sample.rbegin(); row != sample.rend() && row->rank() < limit; ++row) {
      const double stands_for = std::max(row->bytes(), 1 / limit);
      all += stands_for;
      const bool is_latest = seen.insert(row->hash).second;
      if (is_latest && !is_gone(row->stamp, sizeof row->stamp, horizons.of(row->table))) {
        live += stands_for;
      }
    }
  }
  const double share = all == 0 ? 1 : live / all;
  if (deletions == 0) return share;

  // Deletions are not sampled. Each is taken to erase one row of the mean size.
  const auto rows = static_cast<double>(std::max<uint64_t>(entries - deletions, 1));
  return std::max(share - static_cast<double>(deletions) / rows, 0.0);
}

std::shared_ptr<rocksdb::CompactionFilterFactory> make_gone_row_filter(
    std::shared_ptr<const Horizons> horizons) {
  auto factory = std::make_shared<GoneRowFilterFactory>();
  factory->horizons = std::move(horizons);
  return factory;
}

}  // namespace tbe::store
