#include "problem.h"

#include <gtest/gtest.h>

#include "core/rules.h"
#include "reference_rules.h"

namespace tbe::test {
namespace {

// Weights use every bit of their type. Gradients and sample weights are coarse, so that their sums
// are exact in FP32 and one lost term shows however long the run.
constexpr int kFineSteps = 1 << 20;
constexpr int kCoarseSteps = 8;

// `actual` is `expected`, computed in FP32 and rounded once to `dtype`.
testing::AssertionResult is_close(const Values& actual, const Values& expected, DType dtype,
                                  double slack = 4e-6) {
  const double rounding = dtype == DType::kBFloat16  ? 0x1p-8
                          : dtype == DType::kFloat16 ? 0x1p-11
                                                     : 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double size = std::abs(expected[i]);
    if (std::abs(actual[i] - expected[i]) <= rounding * size + slack * (1 + size)) continue;
    return testing::AssertionFailure()
           << "column " << i << " is " << actual[i] << ", not " << expected[i];
  }
  return testing::AssertionSuccess();
}

}  // namespace

Problem::Problem(const Backend& backend, ProblemSpec spec)
    : backend_(backend),
      spec_(std::move(spec)),
      runtime_(spec_.threads),
      random_(spec_.tables[0].dim) {
  for (TableShape& table : spec_.tables) {
    if (table.live_rows.empty()) {
      table.live_rows.resize(table.rows);
      std::iota(table.live_rows.begin(), table.live_rows.end(), 0);
    }
    Matrix& weights = weights_.emplace_back(table.rows, table.dim, spec_.weights_dtype);
    for (const int64_t row : table.live_rows)
      weights.set_row(row, draw_values(table.dim, kFineSteps));
  }
  draw_bags();
  output_gradient_ = Matrix(output_rows_, output_width_, spec_.output_dtype);
  for (int64_t row = 0; row < output_rows_; ++row) {
    output_gradient_.set_row(row, draw_values(output_width_, kCoarseSteps));
  }
}

// Multiples of 1 / steps in [-1, 1].
Values Problem::draw_values(int64_t count, int steps) {
  Values values(count);
  for (double& value : values) value = static_cast<double>(random_() % (2 * steps + 1)) / steps - 1;
  return values;
}

void Problem::draw_bags() {
  const bool is_sequence = spec_.pooling == Pooling::kSequence;
  int64_t column = 0;
  for (const int32_t table : spec_.feature_tables) {
    const std::vector<int64_t>& rows = spec_.tables[table].live_rows;
    for (int64_t bag = 0; bag < spec_.batch_size; ++bag) {
      const size_t length = bag == 0 ? spec_.max_length : random_() % (spec_.max_length + 1);
      const double share = spec_.pooling == Pooling::kMean ? 1 / static_cast<double>(length) : 1;
      for (size_t i = 0; i < length; ++i) {
        const size_t position = indices_.size();
        const bool is_padding = position % 7 == 6;
        const int64_t row = indices_.emplace_back(is_padding ? -1 : rows[random_() % rows.size()]);
        sample_weights_.push_back(
            spec_.weighted ? static_cast<float>(draw_values(1, kCoarseSteps)[0]) : 1);
        const int64_t output_row = is_sequence ? static_cast<int64_t>(position) : bag;
        if (!is_padding) terms_.push_back({{table, row}, position, output_row, column, share});
      }
      offsets_.push_back(static_cast<int64_t>(indices_.size()));
    }
    if (!is_sequence) column += spec_.tables[table].dim;
  }
  output_rows_ = is_sequence ? offsets_.back() : spec_.batch_size;
  output_width_ = is_sequence ? spec_.tables[0].dim : column;
}

Batch Problem::batch(const Matrix& output) const {
  Batch batch;
  for (size_t i = 0; i < weights_.size(); ++i) {
    Table& table = batch.tables.emplace_back();
    table.rows = spec_.tables[i].rows;
    table.dim = spec_.tables[i].dim;
    table.weights = weights_[i].array();
  }
  batch.segments = fixed_segments(batch.tables, spec_.feature_tables, spec_.batch_size,
                                  spec_.pooling, output_width_);
  batch.ids = {{indices_.data(), static_cast<int64_t>(indices_.size())},
               {offsets_.data(), static_cast<int64_t>(offsets_.size())},
               spec_.weighted ? sample_weights_.data() : nullptr,
               spec_.pooling};
  batch.output = {output.array().base, spec_.output_dtype};
  return batch;
}

Values Problem::weights_of(const RowId& id) const { return weights_[id.first].row(id.second); }

Values Problem::gradient_of(const Term& term) const {
  const Values row = output_gradient_.row(term.output_row);
  return {row.begin() + term.column, row.begin() + term.column + spec_.tables[term.id.first].dim};
}

std::map<Problem::RowId, Values> Problem::row_gradients() const {
  std::map<RowId, Values> sums;
  for (const Term& term : terms_) {
    Values& sum = sums.try_emplace(term.id, spec_.tables[term.id.first].dim).first->second;
    add_scaled(sum.data(), term.share * sample_weights_[term.position], gradient_of(term));
  }
  return sums;
}

void Problem::check_lookup() {
  std::vector<Values> expected(output_rows_, Values(output_width_));
  for (const Term& term : terms_) {
    add_scaled(&expected[term.output_row][term.column], term.share * sample_weights_[term.position],
               weights_of(term.id));
  }
  Matrix output(output_rows_, output_width_, spec_.output_dtype);
  for (int64_t row = 0; row < output_rows_; ++row) output.set_row(row, Values(output_width_, NAN));

  backend_.lookup(batch(output), {}, {BoundsMode::kFatal}, runtime_);

  for (int64_t row = 0; row < output_rows_; ++row) {
    ASSERT_TRUE(is_close(output.row(row), expected[row], spec_.output_dtype)) << "output " << row;
  }
}

void Problem::check_sample_weight_gradient() {
  Values expected(indices_.size());
  for (const Term& term : terms_) {
    expected[term.position] = term.share * dot(weights_of(term.id), gradient_of(term));
  }
  Batch unweighted = batch(output_gradient_);
  unweighted.ids.sample_weights = nullptr;
  std::vector<float> actual(indices_.size(), NAN);

  backend_.sample_weight_gradient(unweighted, kNoClipping, {}, nullptr, actual.data(), runtime_);

  ASSERT_TRUE(is_close({actual.begin(), actual.end()}, expected, DType::kFloat32, /*slack=*/2e-5));
}

void Problem::check_sparse_gradient() {
  std::vector<int64_t> expected_rows;
  Values expected;
  for (const auto& [id, gradient] : row_gradients()) {
    if (id.first != 0) break;
    expected_rows.push_back(id.second);
    expected.insert(expected.end(), gradient.begin(), gradient.end());
  }
  Batch first_table = batch(output_gradient_);
  for (size_t i = 1; i < first_table.tables.size(); ++i) first_table.tables[i].trainable = false;
  const Table& table = first_table.tables[0];
  std::vector<int64_t> rows;
  std::vector<float> values;
  const auto allocate = [&](GradientSize size) {
    rows.resize(size.entries);
    values.resize(size.values, NAN);
    return SparseGradient{rows.data(), values.data()};
  };

  const std::vector<SparseGradientOptions::Placement> by_row(first_table.tables.size());
  backend_.sparse_gradient(first_table, kNoClipping, {by_row, table.dim, allocate}, runtime_);

  ASSERT_EQ(rows, expected_rows);
  ASSERT_TRUE(is_close({values.begin(), values.end()}, expected, DType::kFloat32));
}

void Problem::check_update(const std::string& optimizer) {
  const RuleSpec& rule = find_rule(optimizer);
  Batch with_states = batch(output_gradient_);
  std::vector<std::vector<Matrix>> quantities;  // per table, in the order of RowValues
  std::map<RowId, RowValues> expected;
  for (size_t table = 0; table < weights_.size(); ++table) {
    const TableShape& shape = spec_.tables[table];
    std::vector<Matrix>& matrices = quantities.emplace_back(1, weights_[table]);
    for (size_t i = 0; i < rule.states.size(); ++i) {
      const int64_t width = rule.states[i].per == Per::kRow ? 1 : shape.dim;
      Matrix& state = matrices.emplace_back(shape.rows, width, DType::kFloat32);
      with_states.tables[table].states[i] = state.array();
      for (const int64_t row : shape.live_rows) {
        Values values = draw_values(width, kFineSteps);
        for (double& value : values) value = std::abs(value);
        state.set_row(row, values);
      }
    }
    for (const int64_t row : shape.live_rows) {
      for (const Matrix& matrix : matrices) expected[{table, row}].push_back(matrix.row(row));
    }
  }
  for (const auto& [id, sum] : row_gradients()) reference_rules().at(optimizer)(expected[id], sum);

  int64_t updates = kStep - 1;
  UpdateOptions options;
  options.rule = rule.index;
  std::copy_n(Values{kEps, kBeta1, kBeta2}.begin(), rule.parameters.size(), options.parameters);
  options.clock = {&kLearningRate, &updates};
  backend_.update(with_states, kNoClipping, options, runtime_);

  EXPECT_EQ(updates, kStep);
  for (const auto& [id, values] : expected) {
    for (size_t i = 0; i < values.size(); ++i) {
      const Matrix& matrix = quantities[id.first][i];
      ASSERT_TRUE(is_close(matrix.row(id.second), values[i], matrix.array().dtype))
          << optimizer << ", table " << id.first << ", row " << id.second << ", quantity " << i;
    }
  }
}

}  // namespace tbe::test
