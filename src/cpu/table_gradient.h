// The gradient of one table: GROUP its ids by row, then REDUCE each row's gradients for a sink.
#pragma once

#include "core/batch_view.h"
#include "cpu/kernels.h"
#include "host/pages.h"
#include "host/team.h"

namespace tbe::cpu {

// The sums do not depend on the team: the sorted order is unique, and long runs are cut at fixed
// distances from their start.
class TableGradient {
 public:
  // What one call of group() or reduce() needs, until it returns.
  struct Workspace {
    host::Scratch spare_entries;
    host::Scratch packed_gradient;
    host::Scratch partial_sums;
  };

  // Some distinct rows: whole runs of ordinary length, or a single long one.
  struct Part {
    int64_t begin;
    int64_t end;
    bool is_long_run;
  };

  using Sink = std::function<void(size_t part, const Span& span)>;

  // `segments` are all those of one table.
  TableGradient(const Kernels& kernels, const BatchView& batch, const Segment* const* segments,
                size_t segment_count, float max_gradient);

  [[nodiscard]] int32_t table_index() const { return table_index_; }
  [[nodiscard]] const Table& table() const { return batch_->tables[table_index_]; }
  [[nodiscard]] int64_t ids() const { return ids_; }
  [[nodiscard]] int64_t cost() const;

  // Grows the workspace now, so that running out of memory cannot leave a step half applied.
  void reserve(Workspace& workspace) const;

  // `entries` and, with sample weights, `weighted` have room for ids(), and outlive reduce().
  void group(Entry* entries, WeightedSource* weighted, const host::Team& team,
             Workspace& workspace);

  [[nodiscard]] const std::vector<Part>& parts() const { return parts_; }
  [[nodiscard]] int64_t distinct_rows(const Part& part) const;

  // Calls `sink` once for each part, from any thread of the team.
  void reduce(const host::Team& team, Workspace& workspace, const Sink& sink) const;

 private:
  // One segment's share of the table's ids and gradient rows.
  struct Piece {
    const Segment* segment;
    int64_t first_id;  // in the batch
    int64_t ids;
    int64_t rows;
    int64_t ids_before;  // in this table
    int64_t rows_before;
  };

  template <class Body>
  void for_each_piece(Body&& body) const;

  [[nodiscard]] bool is_sequence() const { return batch_->ids.pooling == Pooling::kSequence; }
  [[nodiscard]] int64_t element_of(const Piece& piece, int64_t row) const;
  int64_t locate_sources();  // Returns how many an entry must tell apart.
  [[nodiscard]] size_t max_partial_sums() const;
  template <class CountKey>
  void fill_entries(const Piece& piece, int64_t begin, int64_t end, Entry* entries,
                    CountKey count_key) const;
  [[nodiscard]] int64_t find_end_row() const;
  void cut_into_parts();
  [[nodiscard]] GradientRows gradient_rows(const host::Team& team, Workspace& workspace) const;

  const Kernels* kernels_;
  const BatchView* batch_;
  const Segment* const* segments_;
  size_t segment_count_;
  float max_gradient_;
  int32_t table_index_;
  int64_t ids_ = 0;
  int64_t gradient_rows_ = 0;
  int64_t end_row_ = 0;  // above every row that its ids name
  int source_bits_ = 0;
  // Unless the gradient is packed, source s is the row at first_element_ + s * source_unit_.
  bool needs_packing_ = false;
  int64_t first_element_ = 0;
  int64_t source_unit_ = 0;
  Entry* entries_ = nullptr;
  WeightedSource* weighted_ = nullptr;
  std::vector<Part> parts_;
};

}  // namespace tbe::cpu
