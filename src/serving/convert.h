// What turns trained rows into the arrays of a served table. All memory is the host's.
#pragma once

#include "core/served_table.h"
#include "host/team.h"

namespace tbe::serving {

// Packs `count` rows of FP32 values into `target`. Returns the position of the first value that
// this row type cannot hold, or -1.
TBE_EXPORT int64_t pack_rows(const float* values, int64_t count, int dim, const RowArray& target,
                             const host::Team& team);

// Fills the RowIndex of these distinct ids.
TBE_EXPORT void build_index(const int64_t* ids, int64_t count, uint32_t* entries);

// A checksum for each `piece_bytes` of the data; the last piece may be shorter. With a `first_word`
// they are the blocks of a file from there on, and without one each piece counts from 0.
TBE_EXPORT void checksum_pieces(const char* data, int64_t bytes, int64_t piece_bytes,
                                std::optional<int64_t> first_word, uint64_t* sums,
                                const host::Team& team);

}  // namespace tbe::serving
