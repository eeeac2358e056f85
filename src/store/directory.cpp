#include "store/directory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <fstream>
#include <system_error>

#include "core/errors.h"
#include "store/files.h"

namespace tbe::store {
namespace {

namespace fs = std::filesystem;

constexpr int kFormatVersion = 1;
constexpr const char* kFormatFile = "tbe-format";
constexpr const char* kLockFile = "tbe-lock";
constexpr const char* kWork = "tbe-work";
constexpr const char* kStagedWork = "tbe-work-staged";
constexpr std::string_view kFlushPrefix = "tbe-flush-";

bool starts_with(const std::string& text, std::string_view prefix) {
  return text.compare(0, prefix.size(), prefix) == 0;  // NOLINT(modernize-use-starts-ends-with)
}

// 0 unless the name is that of a complete flush.
uint64_t flush_number(const std::string& name) {
  if (!starts_with(name, kFlushPrefix)) return 0;
  uint64_t number = 0;
  const char* end = name.data() + name.size();
  return std::from_chars(name.data() + kFlushPrefix.size(), end, number).ptr == end ? number : 0;
}

void require_format(const fs::path& file) {
  int version = 0;
  if (!(std::ifstream(file) >> version)) throw StoreError(file.string() + " is damaged");
  require(version == kFormatVersion, "the store in ", file.parent_path().string(),
          " has format version ", version, "; this release reads ", kFormatVersion);
}

}  // namespace

Directory::Directory(const std::string& path, Access access) : path_(fs::absolute(path)) {
  if (access == Access::kReadOnly) {
    if (fs::is_directory(path_)) find_last_flush();
    if (last_flush_ == 0) throw StoreError("there is no store or snapshot in " + path_.string());
    return;
  }
  create_durably(path_);
  lock();
  try {
    find_last_flush();
    remove_all_but_last_flush();
    fs::remove_all(work());
  } catch (...) {
    unlock();
    throw;
  }
}

Directory::~Directory() {
  if (lock_ < 0) return;
  std::error_code left_for_the_next_opening;
  fs::remove_all(work(), left_for_the_next_opening);
  unlock();
}

fs::path Directory::work() const { return path_ / kWork; }

fs::path Directory::flush(uint64_t number) const {
  return path_ / concatenate(kFlushPrefix, number);
}

void Directory::lock() {
  lock_ = ::open((path_ / kLockFile).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (lock_ < 0) fail("cannot open", path_ / kLockFile);
  if (::flock(lock_, LOCK_EX | LOCK_NB) == 0) return;
  const int error = errno;
  ::close(lock_);
  if (error != EWOULDBLOCK) fail("cannot lock", path_ / kLockFile, error);
  throw StoreError("the store in " + path_.string() +
                   " is already open, in this process or another; close() it there first");
}

// Closing alone would leave the lock with forked children.
void Directory::unlock() {
  ::flock(lock_, LOCK_UN);
  ::close(lock_);
  lock_ = -1;
}

// The format file is written after the first flush, so it also tells that there must be one.
void Directory::find_last_flush() {
  const bool has_format = fs::exists(path_ / kFormatFile);
  if (has_format) require_format(path_ / kFormatFile);
  for (const auto& entry : fs::directory_iterator(path_)) {
    last_flush_ = greater(last_flush_, flush_number(entry.path().filename()));
  }
  if (has_format && last_flush_ == 0) {
    throw StoreError("the store in " + path_.string() + " is damaged: its last flush is missing");
  }
}

void Directory::remove_all_but_last_flush() const {
  std::vector<fs::path> stale = {path_ / kStagedWork};
  for (const auto& entry : fs::directory_iterator(path_)) {
    const fs::path& path = entry.path();
    const bool is_draft = path.extension() == ".tmp";  // RocksDB's name for an unfinished flush
    const bool is_flush = flush_number(is_draft ? path.stem() : path.filename()) > 0;
    if (is_flush && path != flush(last_flush_)) stale.push_back(path);
  }
  for (const fs::path& path : stale) fs::remove_all(path);
}

void Directory::adopt_next_flush() {
  ++last_flush_;
  sync(path_);
  if (!fs::exists(path_ / kFormatFile))
    replace_durably(path_ / kFormatFile, concatenate(kFormatVersion, "\n"));
  remove_all_but_last_flush();
}

// RocksDB never changes a table file, so those can be shared.
void Directory::stage_work(const fs::path& flush) const {
  const fs::path staged = path_ / kStagedWork;
  fs::remove_all(staged);
  fs::create_directory(staged);
  for (const auto& entry : fs::directory_iterator(flush)) {
    const fs::path target = staged / entry.path().filename();
    if (entry.path().extension() == ".sst") {
      std::error_code not_linked;
      fs::create_hard_link(entry.path(), target, not_linked);
      if (!not_linked) continue;
    }
    fs::copy_file(entry.path(), target);
    fs::permissions(target, fs::perms::owner_write, fs::perm_options::add);
    sync(target);
  }
}

void Directory::adopt_staged_work() const {
  fs::remove_all(work());
  fs::rename(path_ / kStagedWork, work());
}

}  // namespace tbe::store
