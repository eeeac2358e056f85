#include "store/rocksdb_options.h"

#include <rocksdb/env.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/listener.h>
#include <rocksdb/table.h>

#include "store/rocksdb_garbage.h"
#include "store/rocksdb_key_filter.h"

namespace tbe::store {
namespace {

// With assertions on, as in Debian's build, RocksDB aborts when its own log meets a full disk.
struct SilentLog final : rocksdb::Logger {
  SilentLog() : Logger(rocksdb::HEADER_LEVEL) {}
  using Logger::Logv;
  void Logv(const char* /*format*/, va_list /*arguments*/) override {}
};

// RocksDB takes most failed writes for the end of the database, and in 7.8 it cannot ingest files
// after Resume(). But such a write changes nothing in memory, its caller gets the error, and a
// working copy is never opened again. So the database can go on as if nothing had happened.
struct HarmlessErrors final : rocksdb::EventListener {
  void OnBackgroundError(rocksdb::BackgroundErrorReason /*reason*/,
                         rocksdb::Status* error) override {
    if (error->IsIOError()) *error = rocksdb::Status::OK();
  }

  void OnErrorRecoveryBegin(rocksdb::BackgroundErrorReason /*reason*/, rocksdb::Status /*error*/,
                            bool* recovers_by_itself) override {
    *recovers_by_itself = false;
  }
};

}  // namespace

rocksdb::Options tuned_options(std::shared_ptr<const Horizons> horizons) {
  rocksdb::BlockBasedTableOptions table;
  table.no_block_cache = true;  // the row cache has the rows that are read again
  table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));
  table.index_block_restart_interval = 8;
  table.format_version = 5;

  rocksdb::Options options;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  options.compression = rocksdb::kNoCompression;
  options.compaction_filter_factory = make_gone_row_filter(std::move(horizons));
  options.disable_auto_compactions = true;  // the Merger decides
  options.level_compaction_dynamic_level_bytes = false;
  options.max_compaction_bytes = uint64_t{1} << 60;       // or it would cut files for later merges
  options.compaction_readahead_size = size_t{256} << 10;  // for each of up to 40 runs
  options.bytes_per_sync = size_t{1} << 20;  // the disk works while a file is being made
  options.allow_fallocate = false;           // it would reserve room for a merge's garbage too
  options.max_manifest_file_size = size_t{1} << 20;  // every flush copies it
  options.avoid_flush_during_shutdown = true;
  options.info_log = std::make_shared<SilentLog>();
  options.listeners.push_back(std::make_shared<HarmlessErrors>());
  options.max_bgerror_resume_count = 0;
  options.db_host_id = "";  // or every file would name the machine
  options.stats_dump_period_sec = 0;
  options.stats_persist_period_sec = 0;
  return options;
}

rocksdb::Options for_partitions(rocksdb::Options options) {
  // A new run goes to the level above the last one, or to level 0 if none is free.
  options.num_levels = 32;
  options.table_properties_collector_factories = {make_sampler(), make_key_filter_builder()};
  return options;
}

rocksdb::IngestExternalFileOptions ingestion_options() {
  rocksdb::IngestExternalFileOptions options;
  options.move_files = true;
  options.write_global_seqno = false;
  return options;
}

}  // namespace tbe::store
