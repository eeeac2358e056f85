// Garbage is what takes room on disk and is never read: the earlier versions of rows, and the rows
// that are erased or gone. This file tells how much there is, and drops the gone rows in a merge.
//
// Each table file carries a sample of its keys. Whether a key is sampled depends on its hash, so
// all files sample the same keys, and the versions of a row can be counted without reading any.
#pragma once

#include <rocksdb/compaction_filter.h>
#include <rocksdb/table_properties.h>

#include <memory>
#include <vector>

#include "store/horizons.h"

namespace tbe::store {

// Adds the sample to the properties of each file that is written.
std::shared_ptr<rocksdb::TablePropertiesCollectorFactory> make_sampler();

// The share of the files' bytes that is not garbage, to a few percent. The newest file comes first.
double live_share(const std::vector<const rocksdb::TableProperties*>& files,
                  const Horizons& horizons);

// Unless a merge includes the oldest run, RocksDB leaves a deletion in place of a row that this
// drops. So no earlier version comes back.
std::shared_ptr<rocksdb::CompactionFilterFactory> make_gone_row_filter(
    std::shared_ptr<const Horizons> horizons);

}  // namespace tbe::store
