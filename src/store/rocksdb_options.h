// How RocksDB is set up for rows.
#pragma once

#include <rocksdb/options.h>

namespace tbe::store {

// A new run goes to the level above the last one. Those that find none free go to level 0.
constexpr int kLevels = 32;

// For point reads and writes of random keys, whose values do not compress.
rocksdb::Options tuned_options();

rocksdb::IngestExternalFileOptions ingestion_options();

}  // namespace tbe::store
