// Rows in RocksDB, in a Directory. This is the entry point of libtbe_rocksdb.
#include <pthread.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <optional>

#include "core/errors.h"
#include "store/directory.h"
#include "store/rocksdb_buffered.h"

namespace tbe::store {
namespace {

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

  std::vector<uint8_t> read(Rows& rows) override { return db().read(rows); }

  void write(const Rows& rows) override {
    if (rows.size() > 0) writable_db().write(rows);
  }

  void erase(const Keys& keys) override {
    if (keys.size() > 0) writable_db().erase(keys);
  }

  std::vector<int64_t> list(int32_t table, uint64_t& cursor, size_t limit) override {
    return db().list(table, cursor, limit);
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
    BufferedDatabase& db = writable_db();
    const uint64_t number = directory_->next_flush();
    db.save(commit_label(number) + metadata, directory_->flush(number));
    directory_->add_next_flush();
    has_changes_ = false;
    return commit_ = number;
  }

  [[nodiscard]] bool has_uncommitted_rows() const override { return has_changes_; }

  [[nodiscard]] std::vector<uint64_t> commits() const override { return directory().flushes(); }

  std::string go_to(uint64_t commit) override {
    open(directory().flush(commit), Database::Mode::kRead);
    commit_ = commit;
    is_working_ = has_changes_ = false;

    // RocksDB takes a list of files that was cut short for an earlier state.
    const Database& database = db_->database();
    const std::string record = database.record();
    const std::string label = commit_label(commit);
    if (!rocksdb::Slice(record).starts_with(label))
      database.damaged("its last flush is incomplete");
    if (access_ == Access::kReadOnly) database.verify_checksums();
    return record.substr(label.size());
  }

  void keep_only(uint64_t commit) override { directory().keep_only_flush(commit); }

  void withdraw(uint64_t commit) override {
    directory().remove_flush(commit);
    has_changes_ = has_changes_ || commit == commit_;
  }

 private:
  static std::string commit_label(uint64_t number) { return concatenate(number, "\n"); }

  Directory& directory() const {  // NOLINT(modernize-use-nodiscard): it is also called to throw
    if (!directory_) throw StoreError(concatenate("the store in ", path_, " is closed"));
    return *directory_;
  }

  BufferedDatabase& db() {
    if (db_) return *db_;
    require(is_draft_ || commits().empty(), "the store in ", path_, " must first go to a commit");
    start_working(std::nullopt);
    return *db_;
  }

  BufferedDatabase& writable_db() {
    db();
    if (!is_working_) start_working(directory().flush(commit_));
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
    open(work, flush ? Database::Mode::kWrite : Database::Mode::kCreate);
    is_working_ = has_changes_ = true;
  }

  void open(const std::filesystem::path& folder, Database::Mode mode) {
    db_ = std::make_unique<BufferedDatabase>(path_, folder, mode, horizons_);
  }

  std::string path_;
  Access access_;
  std::shared_ptr<Directory> directory_;  // shared with a draft
  std::unique_ptr<BufferedDatabase> db_;
  uint64_t commit_ = 0;  // the one that it last made or went to
  bool is_draft_ = false;
  bool has_second_work_ = false;
  bool is_working_ = false;
  bool has_changes_ = false;
};

}  // namespace
}  // namespace tbe::store

extern "C" TBE_EXPORT tbe::store::Store* tbe_open_rocksdb_store(const std::string& directory,
                                                                tbe::store::Access access) {
  using namespace tbe::store;
  refuse_forked_process();
  return new RocksDbStore(directory, access, std::make_shared<Directory>(directory, access));
}
