// GROUP: the batch's ids, sorted by table and row. Equal keys form a run, in the order of the ids.
#pragma once

#include "device_batch.cuh"
#include "side_work.cuh"

namespace tbe::cuda {

// Where an id's gradient comes from.
struct alignas(8) Source {
  uint32_t position;  // in the output, in units of Groups::unit elements
  float scale;
};

// An entry for each id: a key, and 4 bytes that are sorted along with it.
struct Groups {
  int64_t size;    // 0 if no id can train anything
  IntArray keys;   // a row's number among the rows of all trainable tables
  int64_t no_row;  // the key of ids that train nothing, after all others
  const uint32_t* values;
  const Source* sources;  // by id, if any scale can differ from 1
  int64_t unit;

  const Table* tables;
  const int64_t* first_keys;
  int32_t table_count;
  int32_t max_dim;

  // A value is the source's position, or else the number of the id.
  [[nodiscard]] TBE_INLINE Source source(int64_t entry) const {
    return sources == nullptr ? Source{values[entry], 1.0F} : sources[values[entry]];
  }

  [[nodiscard]] TBE_INLINE int32_t table_of(int64_t key) const {
    return last_not_above(table_count, key, [&](int32_t table) { return first_keys[table]; });
  }

  [[nodiscard]] TBE_INLINE bool starts_run(int64_t i) const {
    return keys[i] != no_row && (i == 0 || keys[i - 1] != keys[i]);
  }
};

// Makes the Groups of one batch. The steps are apart so that a lookup can come between them.
class Grouper {
 public:
  Grouper(const Batch& batch, Scratch& scratch);

  [[nodiscard]] const DeviceBatch& batch() const { return batch_; }

  // Its sizes are set at once, and its arrays by the steps below.
  [[nodiscard]] const Groups& groups() const { return groups_; }

  // Comes after the batch is sent, and counts its bad indices. It is the last to read the ids.
  void make_entries(const Stream& stream, FaultTally* tally);

  void sort(cudaStream_t stream);

  // All steps, for a backward that has no grouping from its forward.
  void run(const Stream& stream, const Scratch& scratch, FaultTally* tally = nullptr);

 private:
  int call_sort(cudaStream_t stream);

  DeviceBatch batch_;
  Groups groups_ = {};
  char* keys_[2] = {};
  uint32_t* values_[2] = {};
  char* sort_storage_ = nullptr;
  size_t sort_bytes_ = 0;
};

// Groups that a lookup has started to make on a side stream.
struct EarlyGrouping final : Grouping {
  Scratch scratch;
  Grouper grouper;
  FaultTally* tally = nullptr;  // of the lookup, if it checked the ids
  SideWork sorting;  // destroyed first, so that it is joined before the scratch is released

  EarlyGrouping(const Stream& stream, const Batch& batch)
      : grouper(batch, scratch), sorting(stream) {}

  // The batch's own, if it has one that `stream` can use.
  static EarlyGrouping* of(const Batch& batch, const Stream& stream) {
    auto* early = static_cast<EarlyGrouping*>(batch.grouping);
    return early != nullptr && early->sorting.can_join(stream) ? early : nullptr;
  }
};

}  // namespace tbe::cuda
