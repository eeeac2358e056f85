// What TableBatchedEmbeddingBags is made and called with. The defaults are the Python module's.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tbe/detail/library.h"
#include "tbe/enums.h"

namespace tbe {

struct TableSpec {
  int64_t rows = 0;
  int64_t dim = 0;
};

// An option that the optimizer has no use for is refused unless it is left at its default.
struct OptimizerOptions {
  std::string name = "exact_sgd";  // the value of a Python OptimType; "none" leaves a gradient
  double learning_rate = 0.01;
  double eps = detail::default_of("eps");
  double beta1 = detail::default_of("beta1");
  double beta2 = detail::default_of("beta2");
  double eta = detail::default_of("eta");
  double momentum = detail::default_of("momentum");
  double initial_accumulator_value = 0;
  double weight_decay = 0;
  WeightDecayMode weight_decay_mode = WeightDecayMode::kNone;
  int64_t start_iter = 0;  // this and the next are for kDecoupleGlobal
  double lower_bound = 0;
  double max_norm = 0;                   // of an updated row; 0 is no limit
  std::optional<double> max_gradient{};  // clamps the output's gradient
  bool stochastic_rounding = true;
  std::map<std::string, at::ScalarType> state_dtypes{};  // kFloat (the default) or kBFloat16
  double ftrl_l1 = detail::default_of("ftrl_l1");
  double ftrl_l2 = detail::default_of("ftrl_l2");
  std::map<std::string, double> hyper_parameters{};  // any of the rule's, by name
};

struct TableBatchedEmbeddingBagsOptions {
  std::vector<TableSpec> tables{};
  std::vector<int64_t> feature_table_map{};  // empty: one feature per table
  OptimizerOptions optimizer{};
  PoolingMode pooling_mode = PoolingMode::kSum;
  at::ScalarType weights_dtype = at::kFloat;
  at::ScalarType output_dtype = at::kFloat;
  BoundsCheckMode bounds_check_mode = BoundsCheckMode::kRaise;
  at::Device device = at::kCPU;
};

struct ForwardOptions {
  std::optional<at::Tensor> per_sample_weights{};
  std::optional<at::Tensor> feature_requires_grad{};  // zeroes per-sample weights' gradients
  std::vector<std::vector<int64_t>> batch_size_per_feature_per_rank{};  // empty: a fixed batch
};

}  // namespace tbe
