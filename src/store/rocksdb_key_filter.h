// Tells most of the ids that a partition has never seen, without asking RocksDB. Its own filters
// answer the same question, but take far longer for each run, and a new id must pass all runs.
//
// Each table file carries a Bloom filter among its properties, which RocksDB keeps in memory.
#pragma once

#include <rocksdb/db.h>
#include <rocksdb/table_properties.h>

#include <memory>
#include <vector>

#include "store/row_key.h"

namespace tbe::store {

// Adds the filter to the properties of each file that is written.
std::shared_ptr<rocksdb::TablePropertiesCollectorFactory> make_key_filter_builder();

// A flag for each of the sorted keys: 0 if none of the files has a row for it.
std::vector<uint8_t> may_have_rows(const rocksdb::TablePropertiesCollection& files,
                                   const std::vector<RowKey>& keys);

}  // namespace tbe::store
