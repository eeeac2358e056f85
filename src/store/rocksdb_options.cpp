#include "store/rocksdb_options.h"

#include <rocksdb/env.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/listener.h>
#include <rocksdb/table.h>

namespace tbe::store {
namespace {

// With assertions on, as in Debian's build, RocksDB aborts when its own log meets a full disk.
struct SilentLog final : rocksdb::Logger {
  SilentLog() : Logger(rocksdb::HEADER_LEVEL) {}
  using Logger::Logv;
  void Logv(const char* /*format*/, va_list /*arguments*/) override {}
};

// RocksDB takes most failed writes for the end of the database. But the store still has the rows,
// and can call Resume() once its user has made room.
struct ResumableErrors final : rocksdb::EventListener {
  void OnBackgroundError(rocksdb::BackgroundErrorReason /*reason*/,
                         rocksdb::Status* error) override {
    if (error->IsIOError()) *error = rocksdb::Status(*error, rocksdb::Status::kHardError);
  }

  void OnErrorRecoveryBegin(rocksdb::BackgroundErrorReason /*reason*/, rocksdb::Status /*error*/,
                            bool* recovers_by_itself) override {
    *recovers_by_itself = false;
  }
};

}  // namespace

rocksdb::Options tuned_options() {
  rocksdb::BlockBasedTableOptions table;
  table.no_block_cache = true;  // the row cache has the rows that are read again
  table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));
  table.index_block_restart_interval = 8;
  table.format_version = 5;

  rocksdb::Options options;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  options.compression = rocksdb::kNoCompression;
  options.disable_auto_compactions = true;
  options.num_levels = kLevels;
  options.level_compaction_dynamic_level_bytes = false;
  options.max_compaction_bytes = uint64_t{1} << 60;
  options.compaction_readahead_size = size_t{256} << 10;  // for each of up to 40 runs
  options.bytes_per_sync = size_t{1} << 20;  // the disk works while a file is being made
  options.allow_fallocate = false;           // it would reserve room for a merge's garbage too
  options.max_manifest_file_size = size_t{1} << 20;  // every flush copies it
  options.avoid_flush_during_shutdown = true;
  options.info_log = std::make_shared<SilentLog>();
  options.listeners.push_back(std::make_shared<ResumableErrors>());
  options.max_bgerror_resume_count = 0;
  options.db_host_id = "";  // or every file would name the machine
  options.stats_dump_period_sec = 0;
  options.stats_persist_period_sec = 0;
  return options;
}

rocksdb::IngestExternalFileOptions ingestion_options() {
  rocksdb::IngestExternalFileOptions options;
  options.move_files = true;
  options.write_global_seqno = false;
  return options;
}

}  // namespace tbe::store
