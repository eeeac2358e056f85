#include "cpu/table_gradient.h"

#include <algorithm>
#include <numeric>

#include "core/size_limits.h"
#include "cpu/radix_sort.h"
#include "cpu/tuning.h"

namespace tbe::cpu {

template <class Body>
void TableGradient::for_each_piece(Body&& body) const {
  Piece piece = {};
  for (size_t index = 0; index < segment_count_; ++index) {
    piece.segment = segments_[index];
    piece.first_id = batch_->offsets[piece.segment->first_bag];
    piece.ids = batch_->offsets[piece.segment->end_bag] - piece.first_id;
    piece.rows = is_sequence() ? piece.ids : piece.segment->bags();
    body(piece);
    piece.ids_before += piece.ids;
    piece.rows_before += piece.rows;
  }
}

TableGradient::TableGradient(const Kernels& kernels, const BatchView& batch,
                             const Segment* const* segments, size_t segment_count,
                             float max_gradient)
    : kernels_(&kernels),
      batch_(&batch),
      segments_(segments),
      segment_count_(segment_count),
      max_gradient_(max_gradient),
      table_index_(segments[0]->table) {
  for_each_piece([&](const Piece& piece) {
    ids_ += piece.ids;
    gradient_rows_ += piece.rows;
  });
  const int64_t sources = locate_sources();
  source_bits_ = bit_width(batch.ids.sample_weights == nullptr ? sources : ids_);
}

int64_t TableGradient::element_of(const Piece& piece, int64_t row) const {
  const Segment& segment = *piece.segment;
  return is_sequence() ? segment.output_of_id(piece.first_id + row)
                       : segment.output_of_bag(segment.first_bag + row);
}

// Gradient rows are read where they lie, unless they must be changed first. Packing also pays when
// they are read repeatedly: the stride of the output's gradient is often a power of two, which
// would crowd them into a few cache sets.
int64_t TableGradient::locate_sources() {
  const bool is_strided = segments_[0]->output_stride != table().dim;
  needs_packing_ = batch_->output.dtype != DType::kFloat32 || max_gradient_ != kNoClipping ||
                   batch_->ids.pooling == Pooling::kMean ||
                   (is_strided && ids_ >= 2 * gradient_rows_);
  if (needs_packing_) return gradient_rows_;
  int64_t last = 0;
  first_element_ = std::numeric_limits<int64_t>::max();
  for_each_piece([&](const Piece& piece) {
    first_element_ = std::min(first_element_, element_of(piece, 0));
    last = std::max(last, element_of(piece, piece.rows - 1));
  });
  for_each_piece([&](const Piece& piece) {
    source_unit_ = std::gcd(source_unit_, element_of(piece, 0) - first_element_);
    source_unit_ = std::gcd(source_unit_, piece.segment->output_stride);
  });
  source_unit_ = std::max<int64_t>(source_unit_, 1);  // an expanded gradient has a stride of 0
  const int64_t sources = (last - first_element_) / source_unit_ + 1;
  needs_packing_ = sources > kMaxIds;  // more would not fit in an entry, beside the row
  return needs_packing_ ? gradient_rows_ : sources;
}

int64_t TableGradient::cost() const {
  constexpr int64_t kColumnsWorthAnId = 32;
  return ids_ * (table().dim + kColumnsWorthAnId);
}

size_t TableGradient::max_partial_sums() const {
  return ids_ > kRunChunk ? 2 * ids_ / kRunChunk : 0;
}

void TableGradient::reserve(Workspace& workspace) const {
  workspace.spare_entries.get<Entry>(ids_);
  if (needs_packing_) workspace.packed_gradient.get<float>(gradient_rows_ * table().dim);
  workspace.partial_sums.get<float>(max_partial_sums() * table().dim);
}

// Fills in the piece's ids from `begin` to `end`. An id without a row gets one past the last.
template <class CountKey>
void TableGradient::fill_entries(const Piece& piece, int64_t begin, int64_t end, Entry* entries,
                                 const CountKey count_key) const {
  const Table table = this->table();
  const int64_t end_row = end_row_;
  const int bits = source_bits_;
  const float* weights = batch_->ids.sample_weights;
  const int64_t to_table = piece.ids_before - piece.first_id;
  // The source of the piece's first gradient row, and the step to the next.
  const int64_t first =
      needs_packing_ ? piece.rows_before : (element_of(piece, 0) - first_element_) / source_unit_;
  const int64_t step = needs_packing_ ? 1 : piece.segment->output_stride / source_unit_;
  begin += piece.first_id;
  end += piece.first_id;
  batch_->ids.indices.visit([&](const auto* indices) {
    const auto put = [=](int64_t id, int64_t source) {
      int64_t row = indices[id];
      if (__builtin_expect(!table.contains(row), false)) {
        row = table.row_of(row) == kNoRow ? end_row : 0;
      }
      entries[id + to_table] = static_cast<Entry>(row) << bits | static_cast<Entry>(source);
      count_key(row);
    };
    if (is_sequence()) {
      for (int64_t id = begin; id < end; ++id) put(id, first + (id - piece.first_id) * step);
      return;
    }
    const int64_t* offsets = batch_->offsets;
    const int64_t first_bag = piece.segment->first_bag;
    for (int64_t id = begin, bag = batch_->bag_of_id(*piece.segment, id); id < end; ++bag) {
      const int64_t bag_end = std::min(offsets[bag + 1], end);
      const int64_t source = first + (bag - first_bag) * step;
      if (weights == nullptr) {
        for (; id < bag_end; ++id) put(id, source);
        continue;
      }
      for (; id < bag_end; ++id) {
        put(id, id + to_table);
        weighted_[id + to_table] = {static_cast<uint32_t>(source), weights[id]};
      }
    }
  });
}

// Hashed tables in memory declare far more slots than they use. There a look at the indices saves
// the sort a pass.
int64_t TableGradient::find_end_row() const {
  if (bit_width(table().rows) <= 2 * kMaxRadixBits - 2) return table().rows;
  uint64_t bits = 1;
  batch_->ids.indices.visit([&](const auto* indices) {
    for_each_piece([&](const Piece& piece) {
      const auto* own = indices + piece.first_id;
      for (int64_t i = 0, count = piece.ids; i < count; ++i)
        bits |= static_cast<uint64_t>(own[i]) + 1;
    });
  });
  return static_cast<int64_t>(lesser<uint64_t>(bits, table().rows));
}

void TableGradient::group(Entry* entries, WeightedSource* weighted, const host::Team& team,
                          Workspace& workspace) {
  entries_ = entries;
  weighted_ = weighted;
  end_row_ = find_end_row();
  const RadixSort sort(ids_, source_bits_, bit_width(end_row_));
  auto* spare = workspace.spare_entries.get<Entry>(ids_);
  sort.run(entries, spare, team, [&](int64_t begin, int64_t end, Entry* target, auto count_key) {
    for_each_piece([&](const Piece& piece) {
      const int64_t first = std::max<int64_t>(begin - piece.ids_before, 0);
      const int64_t last = std::min(end - piece.ids_before, piece.ids);
      if (first < last) fill_entries(piece, first, last, target, count_key);
    });
  });
  cut_into_parts();
}

void TableGradient::cut_into_parts() {
  const auto first_of_row = [&](int64_t from, int64_t to, Entry row) {
    return std::lower_bound(entries_ + from, entries_ + to, row << source_bits_) - entries_;
  };
  const int64_t size = first_of_row(0, ids_, end_row_);
  parts_.reserve(size / kRunChunk + 1);
  for (int64_t begin = 0; begin < size;) {
    // Any long run that starts within a chunk's length reaches the probe.
    const int64_t probe = std::min(begin + kRunChunk, size) - 1;
    const Entry row = entries_[probe] >> source_bits_;
    const int64_t run_begin = first_of_row(begin, probe, row);
    const int64_t run_end = first_of_row(probe, size, row + 1);
    if (run_end - run_begin <= kRunChunk) {
      parts_.push_back({begin, run_end, false});
    } else {
      if (begin < run_begin) parts_.push_back({begin, run_begin, false});
      parts_.push_back({run_begin, run_end, true});
    }
    begin = run_end;
  }
}

int64_t TableGradient::distinct_rows(const Part& part) const {
  if (part.is_long_run) return 1;
  int64_t count = 1;
  for (int64_t i = part.begin + 1; i < part.end; ++i) {
    count += ((entries_[i] ^ entries_[i - 1]) >> source_bits_) != 0 ? 1 : 0;
  }
  return count;
}

GradientRows TableGradient::gradient_rows(const host::Team& team, Workspace& workspace) const {
  const int dim = table().dim;
  GradientRows rows = {nullptr, dim, dim, source_bits_, weighted_, false};
  if (!needs_packing_) {
    rows.base = reinterpret_cast<const float*>(batch_->output.at(first_element_));
    rows.stride = source_unit_;
    return rows;
  }

  auto* packed = workspace.packed_gradient.get<float>(gradient_rows_ * dim);
  const bool average = batch_->ids.pooling == Pooling::kMean;
  team.for_each_share(gradient_rows_, [&](int /*share*/, int64_t begin, int64_t end) {
    for_each_piece([&](const Piece& piece) {
      const int64_t first = std::max<int64_t>(begin - piece.rows_before, 0);
      const int64_t last = std::min(end - piece.rows_before, piece.rows);
      if (first >= last) return;
      kernels_->pack({{batch_->output.at(element_of(piece, first)), batch_->output.dtype},
                      piece.segment->output_stride,
                      last - first,
                      dim,
                      max_gradient_,
                      average ? batch_->offsets + piece.segment->first_bag + first : nullptr,
                      {packed + (piece.rows_before + first) * dim}});
    });
  });
  rows.base = packed;
  rows.likely_cached = gradient_rows_ * dim * int64_t{sizeof(float)} <= kCachedGradientBytes;
  return rows;
}

void TableGradient::reduce(const host::Team& team, Workspace& workspace, const Sink& sink) const {
  const GradientRows gradients = gradient_rows(team, workspace);
  const int dim = table().dim;

  // Each long run becomes a short one, of the partial sums of its chunks.
  std::vector<Part> chunks;
  std::vector<Entry> summaries;
  std::vector<std::pair<size_t, Part>> long_runs;
  for (size_t index = 0; index < parts_.size(); ++index) {
    const Part& part = parts_[index];
    if (!part.is_long_run) continue;
    const auto first = static_cast<int64_t>(chunks.size());
    const Entry row = entries_[part.begin] >> source_bits_;
    for (int64_t begin = part.begin; begin < part.end; begin += kRunChunk) {
      summaries.push_back(row << bit_width(ids_) | chunks.size());
      chunks.push_back({begin, std::min(begin + kRunChunk, part.end), false});
    }
    long_runs.emplace_back(index, Part{first, static_cast<int64_t>(chunks.size()), true});
  }

  auto* partial_sums = workspace.partial_sums.get<float>(chunks.size() * dim);
  team.for_each(static_cast<int64_t>(parts_.size() + chunks.size()), [&](size_t task, int) {
    if (task >= parts_.size()) {
      const size_t index = task - parts_.size();
      const Part& chunk = chunks[index];
      kernels_->sum_entries(gradients, entries_ + chunk.begin, chunk.end - chunk.begin,
                            partial_sums + index * dim);
    } else if (const Part& part = parts_[task]; !part.is_long_run) {
      sink(task, {entries_ + part.begin, part.end - part.begin, gradients, &table(), table_index_});
    }
  });

  const GradientRows partials = {partial_sums, dim, dim, bit_width(ids_), nullptr, true};
  for (const auto& [index, run] : long_runs) {
    sink(index, {&summaries[run.begin], run.end - run.begin, partials, &table(), table_index_});
  }
}

}  // namespace tbe::cpu
