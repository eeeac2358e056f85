// What a back end is given to pack and unpack the messages between ranks.
#pragma once

#include "core/buckets.h"

namespace tbe {

// target[i] = source[i] + addend. Without a source, target[i] = addend.
struct WordCopy {
  const uint32_t* source;
  uint32_t* target;
  int64_t count;
  uint32_t addend = 0;

  TBE_INLINE void copy(int64_t i) const {
    target[i] = (source == nullptr ? 0 : source[i]) + addend;
  }
};

// A contiguous row for each part of one bucket: the sums from a shard, or their gradient.
struct PartBlock {
  char* rows;
  int32_t first_part;
  int32_t parts;
  int32_t slice;
};

// A feature's output, or its gradient: all columns, or those of one column-wise shard.
struct OutputSlice {
  Output output;  // of its first row and column
  int64_t stride;
  int64_t first_bag;
  int32_t rows;
  int32_t width;
  int32_t first_block;  // its blocks follow each other, in the order of their parts
  int32_t blocks;
  float max_gradient;
  Pooling pooling;
  bool splits_rows;
};

// The arrays of a batch's Buckets that tie its parts to its output rows.
struct PartIndex {
  const int64_t* offsets;
  const int32_t* part_rows;
  const int32_t* parts_of_ids;
  DType dtype;  // of the blocks

  // Calls body(the part's row) for each part of one output row, in the order of their first ids.
  template <class Body>
  TBE_INLINE void for_each_part(const OutputSlice& slice, const PartBlock* all_blocks, int64_t row,
                                Body&& body) const {
    const int64_t* bounds = offsets + slice.first_bag;
    const bool is_sequence = slice.pooling == Pooling::kSequence;
    const int64_t begin = is_sequence ? bounds[0] + row : bounds[row];
    int64_t end = is_sequence ? begin + 1 : bounds[row + 1];
    if (!slice.splits_rows) end = lesser(end, begin + 1);
    const PartBlock* blocks = all_blocks + slice.first_block;
    for (int64_t id = begin; id < end; ++id) {
      const int32_t part = parts_of_ids[id];
      if (part == kNoPart) continue;
      const PartBlock& block = blocks[last_not_above(
          slice.blocks, part, [&](int32_t index) TBE_LAMBDA { return blocks[index].first_part; })];
      body(block.rows + int64_t{part - block.first_part} * slice.width * size_of(dtype));
    }
  }

  // Shards only sum, since only the rank that owns a batch knows a bag's whole length.
  [[nodiscard]] TBE_INLINE float scale(const OutputSlice& slice, int64_t row) const {
    if (slice.pooling != Pooling::kMean) return 1.0F;
    return mean_scale(offsets[slice.first_bag + row + 1] - offsets[slice.first_bag + row]);
  }
};

// Everything but `slices` and `blocks` themselves lies in the back end's memory.
struct OutputParts {
  std::vector<OutputSlice> slices;
  std::vector<PartBlock> blocks;  // none is empty
  PartIndex index;
};

}  // namespace tbe
