// How RocksDB is set up for rows.
#pragma once

#include <rocksdb/options.h>

#include "store/horizons.h"

namespace tbe::store {

// For point reads and writes of random keys, whose values do not compress.
rocksdb::Options tuned_options(std::shared_ptr<const Horizons> horizons);

// The same, with what the column family of a partition needs.
rocksdb::Options for_partitions(rocksdb::Options options);

rocksdb::IngestExternalFileOptions ingestion_options();

}  // namespace tbe::store
