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
constexpr const char* kSecondWork = "tbe-work-staged";
constexpr const char* kUnfinished = ".tmp";  // RocksDB ends the name of an unfinished flush so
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
    if (fs::is_directory(path_)) find_flushes();
    if (flushes_.empty()) throw StoreError("there is no store or snapshot in " + path_.string());
    return;
  }
  create_durably(path_);
  lock();
  try {
    find_flushes();
    remove_unfinished_work();
  } catch (...) {
    unlock();
    throw;
  }
}

Directory::~Directory() {
  if (lock_ >= 0) unlock();
}

fs::path Directory::work(bool second) const { return path_ / (second ? kSecondWork : kWork); }

fs::path Directory::flush(uint64_t number) const {
  return path_ / concatenate(kFlushPrefix, number);
}

std::vector<uint64_t> Directory::flushes() const { return {flushes_.rbegin(), flushes_.rend()}; }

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

// The format file is written once a flush has been kept, so it also tells that there must be one.
void Directory::find_flushes() {
  const bool has_format = fs::exists(path_ / kFormatFile);
  if (has_format) require_format(path_ / kFormatFile);
  for (const auto& entry : fs::directory_iterator(path_)) {
    if (const uint64_t number = flush_number(entry.path().filename())) {
      flushes_.insert(number);
      last_number_ = greater(last_number_, number);
    }
  }
  if (has_format && flushes_.empty()) {
    throw StoreError("the store in " + path_.string() + " is damaged: its last flush is missing");
  }
}

void Directory::remove_unfinished_work() const {
  std::vector<fs::path> stale = {work(false), work(true)};
  for (const auto& entry : fs::directory_iterator(path_)) {
    const fs::path& path = entry.path();
    if (path.extension() == kUnfinished && flush_number(path.stem()) > 0) stale.push_back(path);
  }
  for (const fs::path& path : stale) fs::remove_all(path);
}

void Directory::add_next_flush() {
  flushes_.insert(++last_number_);
  try {
    sync(path_);
  } catch (...) {
    remove_flush(last_number_);
    throw;
  }
}

// Without the rename, a crash could leave a part of the files under the name of a whole flush.
void Directory::remove_flush(uint64_t number) {
  const fs::path unfinished = flush(number).concat(kUnfinished);
  try {
    fs::rename(flush(number), unfinished);
    flushes_.erase(number);
    sync(path_);
    fs::remove_all(unfinished);
  } catch (const fs::filesystem_error&) {
    return;
  }
}

void Directory::keep_only_flush(uint64_t number) {
  for (const uint64_t other : flushes()) {
    if (other != number) remove_flush(other);
  }
  try {
    if (fs::exists(path_ / kFormatFile)) return;
    replace_durably(path_ / kFormatFile, concatenate(kFormatVersion, "\n"));
  } catch (const fs::filesystem_error&) {
    return;  // the store opens without it, and the next flush tries again
  }
}

// RocksDB never changes a table file, so those can be shared.
void copy_flush(const fs::path& flush, const fs::path& work) {
  fs::remove_all(work);
  fs::create_directory(work);
  for (const auto& entry : fs::directory_iterator(flush)) {
    const fs::path target = work / entry.path().filename();
    if (entry.path().extension() == ".sst") {
      std::error_code not_linked;
      fs::create_hard_link(entry.path(), target, not_linked);
      if (!not_linked) continue;
    }
    copy_durably(entry.path(), target);
  }
}

}  // namespace tbe::store
