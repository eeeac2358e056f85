#include "store/rocksdb_database.h"

#include <rocksdb/sst_file_writer.h>
#include <rocksdb/utilities/checkpoint.h>
#include <rocksdb/version.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <optional>
#include <queue>

#include "core/errors.h"
#include "host/prefetch.h"
#include "store/rocksdb_key_filter.h"
#include "store/rocksdb_options.h"

namespace tbe::store {
namespace {

namespace fs = std::filesystem;

// What DB::Open fills in.
#if ROCKSDB_MAJOR >= 10
using OpenedDb = std::unique_ptr<rocksdb::DB>;
rocksdb::DB* release(OpenedDb& db) { return db.release(); }
#else
using OpenedDb = rocksdb::DB*;
rocksdb::DB* release(OpenedDb db) { return db; }
#endif

// A commit to a database that is not split writes one file, not nine.
constexpr uint64_t kMaxUnsplitBytes = uint64_t{16} << 20;

// The filter of a file is built in memory, so splitting a large database writes several runs.
constexpr uint64_t kSplitRunBytes = uint64_t{256} << 20;

// Several reads in flight keep an SSD busy, however few cores there are.
constexpr size_t kMaxReaders = 8;
constexpr size_t kMinRowsPerReader = 1024;
constexpr size_t kRowsPerMultiGet = 32;  // their blocks are all held at once

std::string partition_name(size_t partition) { return concatenate("rows-", partition); }

rocksdb::Slice slice_of(const RowKey::Bytes& key) { return {key.data(), key.size()}; }

}  // namespace

// A run that is being written. Keys must be added in order.
class Database::RunFile {
 public:
  RunFile(Database& database, Family* family)
      : database_(database),
        family_(family),
        path_(database.folder_ / (family->GetName() + ".run")),
        writer_(rocksdb::EnvOptions(database.options_),
                family->GetID() == 0 ? database.options_ : database.partition_options_, family,
                /*invalidate_page_cache=*/false) {
    check(database_.merger_->wait_for_room());
    check(writer_.Open(path_));
  }

  RunFile(const RunFile&) = delete;
  RunFile& operator=(const RunFile&) = delete;

  ~RunFile() {
    std::error_code is_missing_once_ingested;
    fs::remove(path_, is_missing_once_ingested);
  }

  void put(const rocksdb::Slice& key, const rocksdb::Slice& row) { check(writer_.Put(key, row)); }
  void erase_all_rows() { check(writer_.DeleteRange("", kRecordKey)); }
  [[nodiscard]] uint64_t bytes() { return writer_.FileSize(); }

  void add(std::vector<Change> changes) {
    constexpr size_t kAhead = 4;
    std::sort(changes.begin(), changes.end(), [](auto& a, auto& b) { return a.key < b.key; });
    for (size_t i = 0; i < changes.size(); ++i) {
      const Change& later = changes[lesser(i + kAhead, changes.size() - 1)];
      host::prefetch(later.row, static_cast<int64_t>(lesser<size_t>(later.row_bytes, 1024)));
      const Change& change = changes[i];
      const RowKey::Bytes key = change.key.encode();
      check(change.row == nullptr ? writer_.Delete(slice_of(key))
                                  : writer_.Put(slice_of(key), {change.row, change.row_bytes}));
    }
  }

  // Every run has the record's key. So all runs overlap, and RocksDB stacks them by age.
  void ingest(const std::string& record = "") {
    put(kRecordKey, record);
    check(writer_.Finish());
    check(database_.db_->IngestExternalFile(family_, {path_}, ingestion_options()));
#if ROCKSDB_MAJOR < 9
    // These versions stop deleting files once a write of their list has failed.
    check(database_.db_->EnableFileDeletions(/*force=*/true));
#endif
    database_.merger_->wake();
  }

 private:
  void check(const rocksdb::Status& status) const { database_.check(status, "write"); }

  Database& database_;
  Family* family_;
  fs::path path_;
  rocksdb::SstFileWriter writer_;
};

Database::Database(std::string store_path, const fs::path& folder, Mode mode,
                   std::shared_ptr<const Horizons> horizons)
    : store_path_(std::move(store_path)),
      folder_(folder),
      options_(tuned_options(horizons)),
      partition_options_(for_partitions(options_)) {
  options_.create_if_missing = mode == Mode::kCreate;
  std::vector<std::string> names;
  if (mode != Mode::kCreate) {
    check(rocksdb::DB::ListColumnFamilies(options_, folder, &names), "open");
  }
  is_split_ = names.size() > 1;
  std::vector<rocksdb::ColumnFamilyDescriptor> families;
  for (size_t partition = 0; is_split_ && partition < kPartitions; ++partition) {
    families.emplace_back(partition_name(partition), partition_options_);
  }
  families.emplace_back(rocksdb::kDefaultColumnFamilyName, options_);

  OpenedDb db = nullptr;
  std::vector<Family*> handles;
  check(mode == Mode::kRead
            ? rocksdb::DB::OpenForReadOnly(options_, folder, families, &handles, &db)
            : rocksdb::DB::Open(options_, folder, families, &handles, &db),
        "open");
  db_.reset(release(db));
  for (Family* handle : handles) partitions_.emplace_back(handle);
  partitions_.pop_back();  // the database has its own handle of the default family
  if (mode == Mode::kRead) return;
  merger_ = std::make_unique<Merger>(*db_, std::move(horizons));
  watch_families();
}

void Database::check(const rocksdb::Status& status, const char* action) const {
  if (status.ok()) return;
  throw StoreError(
      concatenate("cannot ", action, " the store in ", store_path_, ": ", status.ToString()));
}

void Database::damaged(const std::string& how) const {
  throw StoreError(concatenate("the store in ", store_path_, " is damaged: ", how));
}

Database::Family* Database::family_of(size_t partition) const {
  return is_split_ ? partitions_[partition].get() : db_->DefaultColumnFamily();
}

void Database::read(const std::vector<Wanted>& wanted, Rows& rows,
                    std::vector<uint8_t>& found) const {
  std::array<std::vector<Wanted>, kPartitions> shares;
  for (const Wanted& each : wanted) shares[each.key.partition()].push_back(each);
  std::atomic<size_t> next_share = 0;
  const auto read_shares = [&] {
    for (size_t index = next_share++; index < kPartitions; index = next_share++) {
      std::vector<Wanted>& share = shares[index];
      std::sort(share.begin(), share.end(), [](auto& a, auto& b) { return a.key < b.key; });
      if (is_split_ && !share.empty()) drop_unknown_keys(index, share);
      for (size_t i = 0; i < share.size(); i += kRowsPerMultiGet) {
        read_some(&share[i], lesser(kRowsPerMultiGet, share.size() - i), rows, found);
      }
    }
  };
  const size_t readers = lesser(wanted.size() / kMinRowsPerReader, kMaxReaders);
  std::vector<std::future<void>> others;
  for (size_t reader = 1; reader < readers; ++reader) others.push_back(std::async(read_shares));
  read_shares();
  for (auto& other : others) other.get();
}

// Here and in read_some, the keys are sorted, and of one partition.
void Database::drop_unknown_keys(size_t partition, std::vector<Wanted>& wanted) const {
  rocksdb::TablePropertiesCollection files;
  check(db_->GetPropertiesOfAllTables(family_of(partition), &files), "read");
  std::vector<RowKey> keys(wanted.size());
  std::transform(wanted.begin(), wanted.end(), keys.begin(), [](auto& each) { return each.key; });
  const std::vector<uint8_t> may_exist = may_have_rows(files, keys);
  size_t kept = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (may_exist[i] != 0) wanted[kept++] = wanted[i];
  }
  wanted.resize(kept);
}

void Database::read_some(const Wanted* wanted, size_t count, Rows& rows,
                         std::vector<uint8_t>& found) const {
  std::array<RowKey::Bytes, kRowsPerMultiGet> keys;
  std::array<rocksdb::Slice, kRowsPerMultiGet> slices;
  for (size_t i = 0; i < count; ++i) {
    keys[i] = wanted[i].key.encode();
    slices[i] = slice_of(keys[i]);
  }
  std::vector<rocksdb::PinnableSlice> values(count);
  std::vector<rocksdb::Status> statuses(count);
  db_->MultiGet({}, family_of(wanted->key.partition()), count, slices.data(), values.data(),
                statuses.data(), /*sorted_input=*/true);
  for (size_t i = 0; i < count; ++i) {
    if (statuses[i].IsNotFound()) continue;
    check(statuses[i], "read");
    deliver(values[i].ToStringView(), wanted[i].index, rows, found);
  }
}

void Database::deliver(std::string_view row, size_t index, Rows& rows,
                       std::vector<uint8_t>& found) const {
  if (row.size() != rows.row_bytes()) {
    damaged(concatenate("a row has ", row.size(), " bytes, not ", rows.row_bytes()));
  }
  row.copy(rows.row(index), row.size());
  found[index] = 1;
}

void Database::scan(const RowKey& first,
                    const std::function<bool(uint64_t, std::string_view)>& visit) const {
  const RowKey::Bytes end = RowKey{first.table + 1, 0}.encode();
  const rocksdb::Slice bound = slice_of(end);
  rocksdb::ReadOptions options;
  options.iterate_upper_bound = &bound;

  // An iterator for each family, in a heap whose top has the lowest id.
  std::vector<std::unique_ptr<rocksdb::Iterator>> iterators;
  using Head = std::pair<uint64_t, rocksdb::Iterator*>;
  std::priority_queue<Head, std::vector<Head>, std::greater<>> heads;
  const auto push = [&](rocksdb::Iterator* at) {
    check(at->status(), "read");
    if (at->Valid()) heads.emplace(RowKey::decode(at->key().data()).id, at);
  };
  for (size_t partition = 0; partition < (is_split_ ? kPartitions : 1); ++partition) {
    iterators.emplace_back(db_->NewIterator(options, family_of(partition)));
    iterators.back()->Seek(slice_of(first.encode()));
    push(iterators.back().get());
  }
  while (!heads.empty()) {
    const auto [id, at] = heads.top();
    if (!visit(id, at->value().ToStringView())) return;
    heads.pop();
    at->Next();
    push(at);
  }
}

std::string Database::record() const {
  std::string record;
  const rocksdb::Status status = db_->Get({}, kRecordKey, &record);
  if (!status.IsNotFound()) check(status, "read");
  return record;
}

void Database::verify_checksums() const { check(db_->VerifyChecksum(), "read"); }

bool Database::needs_partitions_for(size_t bytes) const {
  if (!partitions_.empty()) return true;
  rocksdb::ColumnFamilyMetaData metadata;
  db_->GetColumnFamilyMetaData(&metadata);
  return metadata.size + bytes > kMaxUnsplitBytes;
}

// Reads use the default family until the end, so after an error it can start again.
void Database::split() {
  if (is_split_) return;
  while (partitions_.size() < kPartitions) {
    Family* family = nullptr;
    const rocksdb::Status status =
        db_->CreateColumnFamily(partition_options_, partition_name(partitions_.size()), &family);
    if (family != nullptr) partitions_.emplace_back(family);  // it may exist despite an error
    check(status, "write");
  }
  watch_families();

  std::array<std::optional<RunFile>, kPartitions> runs;
  const std::unique_ptr<rocksdb::Iterator> at(db_->NewIterator({}));
  for (at->SeekToFirst(); at->Valid() && at->key().size() == RowKey::kBytes; at->Next()) {
    const size_t partition = RowKey::decode(at->key().data()).partition();
    std::optional<RunFile>& run = runs[partition];
    if (!run) run.emplace(*this, partitions_[partition].get());
    run->put(at->key(), at->value());
    if (run->bytes() < kSplitRunBytes) continue;
    run->ingest();
    run.reset();
  }
  check(at->status(), "read");
  for (std::optional<RunFile>& run : runs) {
    if (run) run->ingest();
  }

  RunFile last(*this, db_->DefaultColumnFamily());
  last.erase_all_rows();
  last.ingest();
  is_split_ = true;
  watch_families();
}

void Database::watch_families() {
  using Contents = Merger::Contents;
  std::vector<Merger::Family> families;
  families.reserve(kPartitions + 1);
  for (const auto& each : partitions_) families.push_back({each.get(), Contents::kSampledRows});
  if (is_split_) families.push_back({db_->DefaultColumnFamily(), Contents::kRecord});
  if (families.empty()) families.push_back({db_->DefaultColumnFamily(), Contents::kFewRows});
  merger_->watch(std::move(families));
}

void Database::add_run(std::vector<Change> changes) {
  RunFile run(*this, family_of(changes.front().key.partition()));
  run.add(std::move(changes));
  run.ingest();
}

void Database::save(std::vector<Change> changes, const std::string& record,
                    const fs::path& folder) {
  RunFile run(*this, db_->DefaultColumnFamily());
  run.add(std::move(changes));
  run.ingest(record);
  rocksdb::Checkpoint* created = nullptr;
  check(rocksdb::Checkpoint::Create(db_.get(), &created), "flush");
  const std::unique_ptr<rocksdb::Checkpoint> checkpoint(created);
  check(checkpoint->CreateCheckpoint(folder), "write");
}

}  // namespace tbe::store
