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

// RocksDB takes most failed writes for the end of the database. But the rows are still in its write
// buffer, so the store can call Resume() once its user has made room.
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
  // Levels would rewrite a row with a random key some tens of times.
  options.compaction_style = rocksdb::kCompactionStyleUniversal;
  options.compaction_options_universal.max_size_amplification_percent = 100;
  options.compaction_options_universal.min_merge_width = 4;
  options.compaction_options_universal.size_ratio = 20;
  options.level0_file_num_compaction_trigger = 8;
  options.level0_slowdown_writes_trigger = 32;
  options.level0_stop_writes_trigger = 48;
  options.target_file_size_base = uint64_t{1} << 30;
  options.compaction_readahead_size = size_t{2} << 20;
  options.write_buffer_size = size_t{64} << 20;
  options.max_write_buffer_number = 2;
  options.memtable_whole_key_filtering = true;
  options.memtable_prefix_bloom_size_ratio = 0.02;
  options.max_background_jobs = 4;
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

rocksdb::WriteOptions unlogged() {
  rocksdb::WriteOptions options;
  options.disableWAL = true;
  options.memtable_insert_hint_per_batch = true;
  return options;
}

}  // namespace tbe::store
