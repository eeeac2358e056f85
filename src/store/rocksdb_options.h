// How RocksDB is set up for rows.
#pragma once

#include <rocksdb/options.h>

namespace tbe::store {

// For point reads and writes of random keys, whose values do not compress.
rocksdb::Options tuned_options();

// A store needs no log, since a crash goes back to its last flush.
rocksdb::WriteOptions unlogged();

}  // namespace tbe::store
