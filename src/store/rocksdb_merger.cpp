#include "store/rocksdb_merger.h"

#include <rocksdb/convenience.h>

#include <algorithm>
#include <map>
#include <optional>

#include "store/rocksdb_garbage.h"

namespace tbe::store {
namespace {

// Merging begins at the first of each pair of limits. At the second, writers wait for it.
struct Limits {
  size_t runs;     // of one family
  double garbage;  // of the database, for each live byte
  double spare_bytes;
};

// The last flush keeps its files, the working copy may have replaced them all, and a merge copies
// one partition of eight. So the disk holds up to 2 * 1.31 + 1/8 times the live bytes. That
// leaves a margin, below three times the rows, for their keys and for the error of the samples.
constexpr Limits kMergeFrom = {20, 0.26, 1 << 20};
constexpr Limits kWaitFrom = {40, 0.31, 2 << 20};

constexpr size_t kMinRunsPerMerge = 6;
constexpr uint64_t kFileBytes = uint64_t{1} << 30;  // a merge takes a thread for each
constexpr uint64_t kMaxThreadsPerMerge = 4;

struct Run {
  int level;
  uint64_t bytes = 0;
  std::vector<std::string> files = {};
};

// The state of a family.
struct Survey {
  rocksdb::ColumnFamilyHandle* family;
  std::vector<Run> runs = {};  // the newest first
  double live_bytes = 0;
  double garbage_bytes = 0;
};

std::vector<Run> runs_of(rocksdb::DB& db, rocksdb::ColumnFamilyHandle* family) {
  rocksdb::ColumnFamilyMetaData metadata;
  db.GetColumnFamilyMetaData(family, &metadata);
  std::vector<Run> runs;
  for (const rocksdb::LevelMetaData& level : metadata.levels) {
    for (const rocksdb::SstFileMetaData& file : level.files) {
      if (level.level == 0 || &file == level.files.data()) runs.push_back({level.level});
      runs.back().bytes += file.size;
      runs.back().files.push_back(file.name);
    }
  }
  return runs;
}

// None if a merge has replaced some of the files meanwhile.
std::optional<double> sampled_live_share(rocksdb::DB& db, const Survey& survey,
                                         const Horizons& horizons) {
  rocksdb::TablePropertiesCollection by_path;
  // A file that cannot be read is reported when its rows are.
  if (!db.GetPropertiesOfAllTables(survey.family, &by_path).ok()) return 1;
  const auto name_of = [](std::string_view path) { return path.substr(path.rfind('/') + 1); };
  std::map<std::string_view, const rocksdb::TableProperties*> by_name;
  for (const auto& [path, properties] : by_path) by_name[name_of(path)] = properties.get();
  std::vector<const rocksdb::TableProperties*> files;
  for (const Run& run : survey.runs) {
    for (const std::string& file : run.files) {
      if (files.emplace_back(by_name[name_of(file)]) == nullptr) return std::nullopt;
    }
  }
  return live_share(files, horizons);
}

Survey survey_of(rocksdb::DB& db, const Merger::Family& family, const Horizons& horizons) {
  for (;;) {
    Survey survey = {family.handle, runs_of(db, family.handle)};
    if (survey.runs.empty()) return survey;
    double bytes = 0;
    for (const Run& run : survey.runs) bytes += static_cast<double>(run.bytes);
    if (family.contents == Merger::Contents::kSampledRows) {
      const std::optional<double> share = sampled_live_share(db, survey, horizons);
      if (!share) continue;
      survey.live_bytes = *share * bytes;
    } else {
      const bool is_record = family.contents == Merger::Contents::kRecord;
      const Run& live = is_record ? survey.runs.front() : survey.runs.back();
      survey.live_bytes = static_cast<double>(live.bytes);
    }
    survey.garbage_bytes = bytes - survey.live_bytes;
    return survey;
  }
}

// The state of all families.
struct Overview {
  Overview(rocksdb::DB& db, const std::vector<Merger::Family>& families, const Horizons& horizons) {
    for (const Merger::Family& family : families) {
      const Survey survey = survey_of(db, family, horizons);
      live_bytes += survey.live_bytes;
      garbage_bytes += survey.garbage_bytes;
      if (survey.runs.size() > most_runs.runs.size()) most_runs = survey;
      if (survey.garbage_bytes > most_garbage.garbage_bytes) most_garbage = survey;
    }
  }

  [[nodiscard]] bool has_too_many_runs(const Limits& limits) const {
    return most_runs.runs.size() >= limits.runs;
  }

  [[nodiscard]] bool is_too_large(const Limits& limits, double for_live_bytes) const {
    const double garbage = limits.garbage * for_live_bytes;
    const double for_next_run = std::min<double>(kMaxRunBytes, garbage / 2);
    const double limit = for_live_bytes + garbage - for_next_run + limits.spare_bytes;
    return live_bytes + garbage_bytes > limit;
  }

  double live_bytes = 0;
  double garbage_bytes = 0;
  Survey most_runs = {};
  Survey most_garbage = {};
};

// How many of the newest runs to merge, to have fewer. An older run joins only if it is small
// beside the others, so that a row is rewritten once each time that the store grows about tenfold.
size_t count_small_runs(const std::vector<Run>& runs) {
  size_t count = 0;
  for (uint64_t bytes = 0; count < runs.size(); bytes += runs[count++].bytes) {
    const bool has_free_level_above = runs[count].level > 1;  // for the result
    if (count >= kMinRunsPerMerge && has_free_level_above && runs[count].bytes > bytes / 2) break;
  }
  return count;
}

rocksdb::Status merge_newest(rocksdb::DB& db, const Survey& survey, size_t count) {
  std::vector<std::string> files;
  uint64_t bytes = 0;
  for (size_t run = 0; run < count; ++run) {
    files.insert(files.end(), survey.runs[run].files.begin(), survey.runs[run].files.end());
    bytes += survey.runs[run].bytes;
  }
  rocksdb::CompactionOptions options;
  options.compression = rocksdb::kNoCompression;
  options.output_file_size_limit = kFileBytes;
  options.max_subcompactions = std::clamp<uint64_t>(bytes / kFileBytes, 1, kMaxThreadsPerMerge);
  const int next_level =
      count < survey.runs.size() ? survey.runs[count].level : db.NumberLevels(survey.family);
  return db.CompactFiles(options, survey.family, files, next_level - 1);
}

// None if no merge is due.
std::optional<rocksdb::Status> merge_once(rocksdb::DB& db, const Overview& overview) {
  const bool is_too_large = overview.is_too_large(kMergeFrom, overview.live_bytes);
  if (is_too_large && !overview.has_too_many_runs(kWaitFrom)) {
    return merge_newest(db, overview.most_garbage, overview.most_garbage.runs.size());
  }
  if (!overview.has_too_many_runs(kMergeFrom)) return std::nullopt;
  return merge_newest(db, overview.most_runs, count_small_runs(overview.most_runs.runs));
}

}  // namespace

Merger::Merger(rocksdb::DB& db, std::shared_ptr<const Horizons> horizons)
    : db_(db), horizons_(std::move(horizons)), worker_([this] { work(); }) {}

Merger::~Merger() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  has_changed_.notify_all();
  rocksdb::CancelAllBackgroundWork(&db_);
  worker_.join();
}

void Merger::watch(std::vector<Family> families) {
  const std::scoped_lock lock(mutex_);
  families_ = std::move(families);
}

std::vector<Merger::Family> Merger::families() {
  const std::scoped_lock lock(mutex_);
  return families_;
}

void Merger::wake() {
  const std::scoped_lock lock(mutex_);
  is_awake_ = true;
  has_changed_.notify_all();
}

rocksdb::Status Merger::wait_for_room() {
  std::optional<uint64_t> earlier_rounds;  // their errors may be from before room was made
  for (;;) {
    // When many rows go at once, writers need not wait: the disk has held those.
    const Overview overview(db_, families(), *horizons_);
    most_live_bytes_ = std::max(most_live_bytes_, overview.live_bytes);
    const bool is_too_large = overview.is_too_large(kWaitFrom, most_live_bytes_);
    if (!is_too_large && !overview.has_too_many_runs(kWaitFrom)) return {};

    std::unique_lock lock(mutex_);
    if (!earlier_rounds) earlier_rounds = rounds_begun_;
    is_awake_ = true;
    has_changed_.notify_all();
    has_changed_.wait(lock, [&, ended = rounds_ended_] { return rounds_ended_ > ended; });
    if (!last_status_.ok() && rounds_ended_ > *earlier_rounds) return last_status_;
  }
}

void Merger::work() {
  for (std::unique_lock lock(mutex_);;) {
    has_changed_.wait(lock, [this] { return is_awake_ || is_stopping_; });
    if (is_stopping_) return;
    is_awake_ = false;
    ++rounds_begun_;
    lock.unlock();
    const std::optional<rocksdb::Status> status =
        merge_once(db_, Overview(db_, families(), *horizons_));
    lock.lock();
    ++rounds_ended_;
    last_status_ = status.value_or(rocksdb::Status());
    if (status && status->ok()) is_awake_ = true;  // another may be due
    has_changed_.notify_all();
  }
}

}  // namespace tbe::store
