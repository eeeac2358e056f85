// Rows in RocksDB, in a Directory. This is the entry point of libtbe_rocksdb.
#include <pthread.h>
#include <rocksdb/db.h>
#include <rocksdb/utilities/checkpoint.h>
#include <rocksdb/version.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <numeric>
#include <optional>

#include "core/errors.h"
#include "store/directory.h"
#include "store/rocksdb_options.h"

namespace tbe::store {
namespace {

// What DB::Open fills in.
#if ROCKSDB_MAJOR >= 10
using OpenedDb = std::unique_ptr<rocksdb::DB>;
rocksdb::DB* release(OpenedDb& db) { return db.release(); }
#else
using OpenedDb = rocksdb::DB*;
rocksdb::DB* release(OpenedDb db) { return db; }
#endif

// Several reads in flight keep an SSD busy, however few cores there are.
constexpr size_t kMaxReaders = 8;
constexpr size_t kMinRowsPerReader = 1024;
constexpr size_t kRowsPerMultiGet = 256;
constexpr size_t kWriteBatchBytes = size_t{4} << 20;

// Sorts after all rows.
constexpr std::string_view kCommitKey = "\xff commit";

// The table and the id, big-endian, so that a table's rows lie together and in order.
class Key {
 public:
  Key() = default;

  Key(uint32_t table, uint64_t id) {
    for (int byte = 0; byte < 4; ++byte) bytes_[3 - byte] = static_cast<char>(table >> (8 * byte));
    for (int byte = 0; byte < 8; ++byte) bytes_[11 - byte] = static_cast<char>(id >> (8 * byte));
  }

  [[nodiscard]] rocksdb::Slice slice() const { return {bytes_.data(), bytes_.size()}; }

  static uint64_t id_in(const rocksdb::Slice& key) {
    uint64_t id = 0;
    for (size_t byte = 4; byte < key.size(); ++byte) id = id << 8 | static_cast<uint8_t>(key[byte]);
    return id;
  }

 private:
  std::array<char, 12> bytes_ = {};
};

// Sorted keys go into the write buffer several times as fast, and share reads of a block.
std::vector<size_t> sorted_order(const Keys& keys) {
  std::vector<size_t> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](size_t a, size_t b) {
    return std::tuple(keys.tables[a], static_cast<uint64_t>(keys.ids[a]), a) <
           std::tuple(keys.tables[b], static_cast<uint64_t>(keys.ids[b]), b);
  });
  return order;
}

// RocksDB's threads are shared by all databases of a process, and a forked child has none of them.
// Its destructors would crash the child as they join those threads, so the child exits before them.
void exit_without_destructors() {
  on_exit(
      [](int status, void* /*unused*/) {
        static_cast<void>(std::fflush(nullptr));
        _exit(status);
      },
      nullptr);
}

// A store of the child's own would wait for those threads forever.
void refuse_forked_process() {
  static const pid_t first_user = [] {
    pthread_atfork(nullptr, nullptr, exit_without_destructors);
    return getpid();
  }();
  if (getpid() == first_user) return;
  throw std::runtime_error(
      "a forked process cannot open a store on disk once its parent has opened one; start it with "
      "multiprocessing's \"spawn\" method");
}

// Reads a flush in place until the first change, so that it opens on a full disk too.
class RocksDbStore final : public Store {
 public:
  RocksDbStore(std::string path, Access access, std::shared_ptr<Directory> directory)
      : path_(std::move(path)), access_(access), directory_(std::move(directory)) {}

  RocksDbStore(const RocksDbStore&) = delete;
  RocksDbStore& operator=(const RocksDbStore&) = delete;
  ~RocksDbStore() override { close(); }

  std::vector<uint8_t> read(Rows& rows) override {
    db();  // before the threads start, since it may open the database
    const std::vector<size_t> order = sorted_order(rows.keys());
    std::vector<uint8_t> found(rows.size());
    const size_t readers = std::clamp<size_t>(rows.size() / kMinRowsPerReader, 1, kMaxReaders);
    const auto read_share = [&](size_t share) {
      const size_t end = rows.size() * (share + 1) / readers;
      for (size_t i = rows.size() * share / readers; i < end; i += kRowsPerMultiGet) {
        read_some(&order[i], lesser(kRowsPerMultiGet, end - i), rows, found);
      }
    };
    std::vector<std::future<void>> others;
    for (size_t share = 1; share < readers; ++share)
      others.push_back(std::async(read_share, share));
    read_share(0);
    for (auto& other : others) other.get();
    return found;
  }

  void write(const Rows& rows) override {
    change(rows.keys(), [&](rocksdb::WriteBatch& batch, const Key& key, size_t i) {
      return batch.Put(key.slice(), rocksdb::Slice(rows.row(i), rows.row_bytes()));
    });
  }

  void erase(const Keys& keys) override {
    change(keys, [](rocksdb::WriteBatch& batch, const Key& key, size_t /*i*/) {
      return batch.Delete(key.slice());
    });
  }

  std::vector<int64_t> list(int32_t table, uint64_t& cursor, size_t limit) override {
    const Key end(table + 1, 0);
    const rocksdb::Slice bound = end.slice();
    rocksdb::ReadOptions options;
    options.iterate_upper_bound = &bound;
    const std::unique_ptr<rocksdb::Iterator> at(db().NewIterator(options));
    const int64_t horizon = horizons_->of(table);
    std::vector<int64_t> ids;
    for (at->Seek(Key(table, cursor).slice()); at->Valid() && ids.size() < limit; at->Next()) {
      if (is_gone(at->value().data(), at->value().size(), horizon)) continue;
      ids.push_back(static_cast<int64_t>(Key::id_in(at->key())));
    }
    check(at->status(), "read");
    if (!ids.empty()) cursor = static_cast<uint64_t>(ids.back()) + 1;
    return ids;
  }

  void copy_rows_from(Store& source, const std::vector<size_t>& row_bytes) override {
    const auto* other = dynamic_cast<RocksDbStore*>(&source);
    if (other == nullptr) return Store::copy_rows_from(source, row_bytes);
    start_working(other->directory().flush(other->commit_));
  }

  std::unique_ptr<Store> make_draft() override {
    directory();
    auto draft = std::make_unique<RocksDbStore>(path_, access_, directory_);
    draft->is_draft_ = true;
    draft->has_second_work_ = !has_second_work_;
    return draft;
  }

  void swap_rows(Store& draft) override {
    auto& other = dynamic_cast<RocksDbStore&>(draft);
    std::swap(db_, other.db_);
    std::swap(horizons_, other.horizons_);
    std::swap(commit_, other.commit_);
    std::swap(has_second_work_, other.has_second_work_);
    std::swap(is_working_, other.is_working_);
    std::swap(has_changes_, other.has_changes_);
    std::swap(has_failed_, other.has_failed_);
  }

  void close() override {
    db_.reset();
    if (directory_ && access_ == Access::kReadWrite) {
      std::error_code left_for_the_next_opening;
      std::filesystem::remove_all(directory_->work(has_second_work_), left_for_the_next_opening);
    }
    directory_.reset();
  }

  uint64_t commit(const std::string& metadata) override {
    rocksdb::DB& db = writable_db();
    const uint64_t number = directory_->next_flush();
    check_write(db.Put(unlogged(), kCommitKey, commit_label(number) + metadata));
    check_write(db.Flush({}));
    rocksdb::Checkpoint* checkpoint = nullptr;
    check(rocksdb::Checkpoint::Create(&db, &checkpoint), "flush");
    check_write(std::unique_ptr<rocksdb::Checkpoint>(checkpoint)
                    ->CreateCheckpoint(directory_->flush(number)));
    directory_->add_next_flush();
    has_changes_ = false;
    return commit_ = number;
  }

  [[nodiscard]] bool has_uncommitted_rows() const override { return has_changes_; }

  [[nodiscard]] std::vector<uint64_t> commits() const override { return directory().flushes(); }

  std::string go_to(uint64_t commit) override {
    OpenedDb db = nullptr;
    check(rocksdb::DB::OpenForReadOnly(tuned_options(), directory().flush(commit), &db), "open");
    db_.reset(release(db));
    commit_ = commit;
    is_working_ = has_changes_ = has_failed_ = false;

    // RocksDB takes a list of files that was cut short for an earlier state.
    std::string record;
    const rocksdb::Status status = db_->Get({}, kCommitKey, &record);
    if (!status.IsNotFound()) check(status, "read");
    const std::string label = commit_label(commit);
    if (!rocksdb::Slice(record).starts_with(label)) damaged("its last flush is incomplete");
    if (access_ == Access::kReadOnly) check(db_->VerifyChecksum(), "read");
    return record.substr(label.size());
  }

  void keep_only(uint64_t commit) override { directory().keep_only_flush(commit); }

  void withdraw(uint64_t commit) override {
    directory().remove_flush(commit);
    has_changes_ = has_changes_ || commit == commit_;
  }

 private:
  static std::string commit_label(uint64_t number) { return concatenate(number, "\n"); }

  void check(const rocksdb::Status& status, const char* action) const {
    if (status.ok()) return;
    throw StoreError(
        concatenate("cannot ", action, " the store in ", path_, ": ", status.ToString()));
  }

  [[noreturn]] void damaged(const std::string& how) const {
    throw StoreError(concatenate("the store in ", path_, " is damaged: ", how));
  }

  void check_write(const rocksdb::Status& status) {
    has_failed_ = !status.ok();
    check(status, "write");
  }

  Directory& directory() const {  // NOLINT(modernize-use-nodiscard): it is also called to throw
    if (!directory_) throw StoreError(concatenate("the store in ", path_, " is closed"));
    return *directory_;
  }

  rocksdb::DB& db() {
    if (db_) return *db_;
    require(is_draft_ || commits().empty(), "the store in ", path_, " must first go to a commit");
    start_working(std::nullopt);
    return *db_;
  }

  rocksdb::DB& writable_db() {
    db();
    if (!is_working_) start_working(directory().flush(commit_));
    if (has_failed_) check_write(db_->Resume());
    has_changes_ = true;
    return *db_;
  }

  // If it fails, the store goes on reading its flush.
  void start_working(const std::optional<std::filesystem::path>& flush) {
    const std::filesystem::path work = directory().work(has_second_work_);
    if (flush) {
      copy_flush(*flush, work);
    } else {
      std::filesystem::remove_all(work);
    }
    rocksdb::Options options = tuned_options();
    options.create_if_missing = !flush;
    OpenedDb db = nullptr;
    check(rocksdb::DB::Open(options, work, &db), "open");
    db_.reset(release(db));
    is_working_ = has_changes_ = true;
  }

  void read_some(const size_t* order, size_t count, Rows& rows, std::vector<uint8_t>& found) {
    std::array<Key, kRowsPerMultiGet> keys;
    std::array<rocksdb::Slice, kRowsPerMultiGet> slices;
    for (size_t i = 0; i < count; ++i) {
      keys[i] = Key(rows.keys().tables[order[i]], rows.keys().ids[order[i]]);
      slices[i] = keys[i].slice();
    }
    std::vector<rocksdb::PinnableSlice> values(count);
    std::vector<rocksdb::Status> statuses(count);
    db().MultiGet({}, db().DefaultColumnFamily(), count, slices.data(), values.data(),
                  statuses.data(), true);
    for (size_t i = 0; i < count; ++i) {
      if (statuses[i].IsNotFound()) continue;
      check(statuses[i], "read");
      if (values[i].size() != rows.row_bytes()) {
        damaged(concatenate("a row has ", values[i].size(), " bytes, not ", rows.row_bytes()));
      }
      std::memcpy(rows.row(order[i]), values[i].data(), rows.row_bytes());
      found[order[i]] = 1;
    }
  }

  template <class Add>
  void change(const Keys& keys, Add&& add) {
    rocksdb::WriteBatch batch;
    const auto send = [&] {
      if (batch.Count() > 0) check_write(writable_db().Write(unlogged(), &batch));
      batch.Clear();
    };
    for (const size_t i : sorted_order(keys)) {
      check(add(batch, Key(keys.tables[i], keys.ids[i]), i), "write");
      if (batch.GetDataSize() >= kWriteBatchBytes) send();
    }
    send();
  }

  std::string path_;
  Access access_;
  std::shared_ptr<Directory> directory_;  // shared with a draft
  std::unique_ptr<rocksdb::DB> db_;
  uint64_t commit_ = 0;  // the one that it last made or went to
  bool is_draft_ = false;
  bool has_second_work_ = false;
  bool is_working_ = false;
  bool has_changes_ = false;
  bool has_failed_ = false;
};

}  // namespace
}  // namespace tbe::store

extern "C" TBE_EXPORT tbe::store::Store* tbe_open_rocksdb_store(const std::string& directory,
                                                                tbe::store::Access access) {
  using namespace tbe::store;
  refuse_forked_process();
  return new RocksDbStore(directory, access, std::make_shared<Directory>(directory, access));
}
