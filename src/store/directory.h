// The files of a store on disk; docs/formats.md describes them.
//
// A flush is a complete RocksDB database in a folder of its own, which appears and disappears by a
// rename and is never changed. Changes go to a working copy made of hard links. Opening deletes the
// working copies, so no log is needed and a crash can show nothing in between.
#pragma once

#include <filesystem>
#include <set>

#include "store/store.h"

namespace tbe::store {

class Directory {
 public:
  Directory(const std::string& path, Access access);
  Directory(const Directory&) = delete;
  Directory& operator=(const Directory&) = delete;
  ~Directory();

  // There are two, for a store and its draft.
  [[nodiscard]] std::filesystem::path work(bool second) const;

  [[nodiscard]] std::filesystem::path flush(uint64_t number) const;
  [[nodiscard]] std::vector<uint64_t> flushes() const;  // the newest first
  [[nodiscard]] uint64_t next_flush() const { return last_number_ + 1; }

  // To be called when the folder of the next flush is complete.
  void add_next_flush();

  // These leave what they cannot delete.
  void remove_flush(uint64_t number);
  void keep_only_flush(uint64_t number);

 private:
  void lock();
  void unlock();
  void find_flushes();
  void remove_unfinished_work() const;

  std::filesystem::path path_;
  int lock_ = -1;
  std::set<uint64_t> flushes_;
  uint64_t last_number_ = 0;
};

// Makes `work` a working copy of a flush, of any store.
void copy_flush(const std::filesystem::path& flush, const std::filesystem::path& work);

}  // namespace tbe::store
