#include "cpu/bucketize.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "host/checked_batch.h"

namespace tbe::cpu {
namespace {

// Sorts the ids of one feature. Sorting moves no id to another feature, so each feature knows where
// its buckets begin, and features can be sorted side by side.
template <class Index, class Id>
class FeatureSorter {
 public:
  FeatureSorter(const BatchView& batch, const Segment& segment, const FeatureSharding& sharding,
                const Buckets& result)
      : indices_(static_cast<const Index*>(batch.ids.indices.data)),
        weights_(batch.ids.sample_weights),
        bounds_(batch.offsets + segment.first_bag),
        bags_(segment.bags()),
        begin_(bounds_[0]),
        end_(bounds_[bags_]),
        strays_before_(batch.offsets[0]),
        table_(batch.tables[segment.table]),
        sharding_(sharding),
        result_(result),
        ids_(static_cast<Id*>(result.ids)),
        sizes_(result.sizes + sharding.first_bucket) {}

  // Returns whether an index is bad.
  [[nodiscard]] bool run() const { return sharding_.rows.shards == 1 ? copy() : split(); }

 private:
  // Calls body(row, first id, end id) for each row of the feature's output.
  template <class Body>
  void for_each_output_row(Body&& body) const {
    if (sharding_.pooling == Pooling::kSequence) {
      for (int64_t id = begin_; id < end_; ++id) body(id - begin_, id, id + 1);
    } else {
      for (int64_t bag = 0; bag < bags_; ++bag) body(bag, bounds_[bag], bounds_[bag + 1]);
    }
  }

  void put_weight(int64_t id, int64_t place) const {
    if (weights_ != nullptr) result_.weights[place] = weights_[id];
    if (result_.places != nullptr) result_.places[id] = static_cast<int32_t>(place);
  }

  [[nodiscard]] bool copy() const {
    const FeatureSorter self = *this;  // so that the compiler knows that no store changes it
    bool has_bad_index = false;
    for (int64_t id = self.begin_; id < self.end_; ++id) {
      int64_t row = self.indices_[id];
      if (__builtin_expect(!self.table_.contains(row), false)) {
        has_bad_index |= self.table_.is_bad(row);
        row = self.table_.row_of(row);
      }
      self.ids_[id - self.strays_before_] = static_cast<Id>(row);
    }
    if (weights_ != nullptr || result_.places != nullptr) {
      for (int64_t id = begin_; id < end_; ++id) put_weight(id, id - strays_before_);
    }
    int64_t part = begin_ - strays_before_;
    self.for_each_output_row([&](int64_t row, int64_t first, int64_t end) {
      if (first == end) return;
      self.result_.part_starts[part] = static_cast<int32_t>(first - self.strays_before_);
      self.result_.part_rows[part] = static_cast<int32_t>(row);
      self.result_.parts_of_ids[first] = static_cast<int32_t>(part++);
    });
    *sizes_ = {part - (begin_ - strays_before_), end_ - begin_};
    return has_bad_index;
  }

  // A counting sort. Between its two passes, parts_of_ids holds each id's shard.
  [[nodiscard]] bool split() const {
    const FeatureSorter self = *this;
    bool has_bad_index = false;
    for (int64_t id = self.begin_; id < self.end_; ++id) {
      has_bad_index |= self.table_.is_bad(self.indices_[id]);
      const int32_t shard =
          self.sharding_.rows.shard_of(self.table_, self.table_.row_of(self.indices_[id]));
      self.result_.parts_of_ids[id] = shard;
      ++self.sizes_[shard].ids;
    }

    struct Cursor {
      int32_t place;
      int32_t part;
      int32_t last_row;
    };
    std::vector<Cursor> cursors(sharding_.rows.shards);
    auto start = static_cast<int32_t>(begin_ - strays_before_);
    for (size_t shard = 0; shard < cursors.size(); ++shard) {
      cursors[shard] = {start, start, -1};
      start += static_cast<int32_t>(sizes_[shard].ids);
    }
    self.for_each_output_row([&](int64_t row, int64_t first, int64_t end) {
      for (int64_t id = first; id < end; ++id) {
        const int32_t shard = self.result_.parts_of_ids[id];
        const auto [place, part, last_row] = cursors[shard];
        const int64_t table_row = self.table_.row_of(self.indices_[id]);
        self.ids_[place] =
            static_cast<Id>(self.sharding_.rows.local_id(self.table_, table_row, shard));
        self.put_weight(id, place);
        // Without a branch, which could not be predicted. If no part starts here, the start and
        // the row go to an unused part, and the next part that does start overwrites them.
        const int32_t starts_part = last_row != row ? 1 : 0;
        self.result_.part_starts[part] = place;
        self.result_.part_rows[part] = static_cast<int32_t>(row);
        self.result_.parts_of_ids[id] = part | (starts_part - 1);
        cursors[shard] = {place + 1, part + starts_part, static_cast<int32_t>(row)};
      }
    });
    for (size_t shard = 0; shard < cursors.size(); ++shard) {
      sizes_[shard].parts = cursors[shard].part - (cursors[shard].place - sizes_[shard].ids);
    }
    return has_bad_index;
  }

  static_assert(kNoPart == -1, "split() gives it by setting all bits");

  const Index* indices_;
  const float* weights_;
  const int64_t* bounds_;
  int64_t bags_;
  int64_t begin_;
  int64_t end_;
  int64_t strays_before_;  // the ids before the first bag, which only bad offsets leave
  Table table_;
  FeatureSharding sharding_;
  Buckets result_;
  Id* ids_;
  BucketSize* sizes_;
};

void count_distinct_rows(const BatchView& batch, const Bucketing& bucketing, RowSet set,
                         int64_t* counts) {
  thread_local host::Scratch scratch;
  set.slots = scratch.get<RowSet::Slot>(set.size);
  std::fill_n(set.slots, set.size, RowSet::kEmpty);
  const auto claim = [](RowSet::Slot* slot, RowSet::Slot key) {
    return *slot == RowSet::kEmpty ? std::exchange(*slot, key) : *slot;
  };
  for (int64_t number = 0; number < batch.segment_count; ++number) {
    const Segment& segment = batch.segments[number];
    const int32_t replica = bucketing.features[segment.feature].replica;
    if (replica == kNotReplicated) continue;
    for (auto id = batch.offsets[segment.first_bag]; id < batch.offsets[segment.end_bag]; ++id) {
      const int64_t row = batch.tables[segment.table].row_of(batch.ids.indices[id]);
      counts[replica] += row != kNoRow && set.insert(replica, row, claim) ? 1 : 0;
    }
  }
}

}  // namespace

void bucketize(const Batch& batch, const Bucketing& bucketing, const Buckets& result,
               Runtime& runtime) {
  host::Scratch scratch;
  const host::CheckedBatch checked(batch, scratch);
  std::copy_n(checked.offsets, batch.ids.offsets.size, result.offsets);
  std::fill_n(result.distinct_rows, bucketing.replicas, 0);
  std::fill_n(result.sizes, bucketing.buckets, BucketSize{});
  if (result.places != nullptr && checked.has_bad_offsets) {
    std::fill_n(result.places, batch.ids.indices.size, batch.ids.indices.size);
  }

  std::atomic<bool> has_faults = checked.has_bad_offsets;
  checked.team(runtime).for_each(checked.segment_count, [&](int64_t number, int /*worker*/) {
    const Segment& segment = checked.segments[number];
    const FeatureSharding& sharding = bucketing.features[segment.feature];
    const bool has_bad_index = batch.ids.indices.visit([&](const auto* indices) {
      using Index = std::decay_t<decltype(*indices)>;
      return result.ids_are_64_bit
                 ? FeatureSorter<Index, int64_t>(checked, segment, sharding, result).run()
                 : FeatureSorter<Index, int32_t>(checked, segment, sharding, result).run();
    });
    if (has_bad_index) has_faults = true;
  });
  *result.faults = has_faults ? checked.find_faults(BoundsMode::kWarn).count : 0;
  if (bucketing.replicas > 0) {
    count_distinct_rows(checked, bucketing, RowSet(batch, bucketing), result.distinct_rows);
  }
}

}  // namespace tbe::cpu
