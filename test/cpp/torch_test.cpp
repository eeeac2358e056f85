// The C++ API, from LibTorch. One file, since each takes long to compile. Expected values are
// worked out by hand or come from torch's dense ops and autograd.
#include <gmock/gmock.h>
#include <torch/autograd.h>
#include <torch/serialize.h>
#include <torch/utils.h>

#include <cstdlib>
#include <sstream>

#include "tbe/module.h"

namespace tbe::test {
namespace {

using at::Tensor;
using testing::HasSubstr;
using Module = TableBatchedEmbeddingBags;
using Options = TableBatchedEmbeddingBagsOptions;

Tensor longs(at::IntArrayRef values) { return at::tensor(values); }
Tensor floats(at::ArrayRef<float> values) { return at::tensor(values); }

testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected,
                                  double tolerance = 1e-5) {
  if (actual.sizes() == expected.sizes() &&
      at::allclose(actual.to(at::kDouble), expected.to(at::kDouble), tolerance, tolerance)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << actual << "\nis not\n" << expected;
}

std::string error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "no error";
}

class Ops : public testing::Test {
 protected:
  const Tensor weights = at::arange(6, at::kFloat);  // rows [0, 1], [2, 3] and [4, 5]
  const Tensor prev_iter = longs({0, 0, 1});
  const ops::Layout layout = {
      {weights, prev_iter}, longs({3, 2, 1, 0, 0, 2, 1, 0, 1}).view({1, 9}), longs({0})};
  const ops::Bags bags = {longs({0, 2, 2}), longs({0, 2, 3})};
  const ops::OutputGradient gradient = {floats({1, 2, 3, 4}).view({2, 2})};
  const Tensor learning_rate = at::full({1}, 0.5, at::kDouble);
  const Tensor step = longs({2});
};

TEST_F(Ops, TrainATableThatTheCallerOwns) {
  // One table of 3 rows and dim 2: trainable, in buffer 0, at offset 0, with a row stride of 2.
  const at::Tensor table = at::ones({3, 2});
  const tbe::ops::Layout layout = {.buffers = {table},
                                   .tables = at::tensor({3L, 2L, 1L, 0L, 0L, 2L}).view({1, 6}),
                                   .feature_tables = at::tensor({0L})};
  const tbe::ops::Bags bags = {.indices = at::tensor({0, 2, 2}), .offsets = at::tensor({0, 2, 3})};
  const at::Tensor output = tbe::ops::lookup(layout, bags);
  tbe::ops::update(
      layout, bags, {.values = at::ones_like(output)},
      {.optimizer = "exact_sgd", .learning_rate = at::tensor({0.25}), .step = at::tensor({0L})});

  EXPECT_TRUE(is_close(output, floats({2, 2, 1, 1}).view({2, 2})));
  EXPECT_TRUE(is_close(table, floats({0.75, 0.75, 1, 1, 0.5, 0.5}).view({3, 2})));
}

TEST_F(Ops, LookupReadsWithPendingDecay) {
  const Tensor output = ops::lookup(
      layout, bags,
      {.output_dtype = at::kHalf, .pending = {learning_rate, step, {.weight_decay = 1}}});
  EXPECT_EQ(output.scalar_type(), at::kHalf);
  EXPECT_TRUE(is_close(output.flatten(), floats({2, 3.5, 2, 2.5})));
}

TEST_F(Ops, UpdateClipsTheGradientLimitsTheNormAndCountsTheStep) {
  ops::update(
      layout, bags, {gradient.values, /*max_gradient=*/1},
      {.optimizer = "exact_sgd", .learning_rate = learning_rate, .step = step, .max_norm = 1});
  EXPECT_TRUE(is_close(weights, floats({-0.5, 0.5, 2, 3, 0.6, 0.8})));
  EXPECT_EQ(step.item<int64_t>(), 3);
}

TEST_F(Ops, SparseGradientHasAnEntryPerDistinctRow) {
  const auto [indices, values] = ops::sparse_gradient(layout, bags, gradient, /*width=*/2);
  EXPECT_TRUE(is_close(indices, longs({0, 2}).view({1, 2})));
  EXPECT_TRUE(is_close(values, floats({1, 2, 4, 6}).view({2, 2})));
}

TEST_F(Ops, PerSampleWeightsGradientIsADotProduct) {
  EXPECT_TRUE(
      is_close(ops::per_sample_weights_gradient(layout, bags, gradient), floats({2, 14, 32})));
  EXPECT_TRUE(
      is_close(ops::per_sample_weights_gradient(layout, bags, gradient,
                                                {.pending = {learning_rate, step, {1, 0, 0.75}}}),
               floats({2, 10.5, 24})));
}

TEST_F(Ops, MalformedArgumentsAreNamed) {
  const auto error = [](const ops::Layout& layout, const ops::Bags& bags) {
    return error_of([&] { ops::lookup(layout, bags); });
  };
  EXPECT_THAT(error({{weights}, layout.tables, longs({1})}, bags), HasSubstr("uses table 1"));
  EXPECT_THAT(error({{weights}, weights, longs({0})}, bags), HasSubstr("tables must be int64"));
  EXPECT_THAT(error({{weights.slice(0, 1)}, layout.tables, longs({0})}, bags),
              HasSubstr("do not fit"));
  EXPECT_THAT(error(layout, {bags.indices, bags.offsets, {}, {5}}), HasSubstr("adds up to 5"));
  EXPECT_THAT(error(layout, {longs({3}), longs({0, 1})}), HasSubstr("index 3 at position 0"));
}

// Three features of two bags each. Some rows recur, and row 1 of each table sits out.
Tensor indices() { return longs({0, 2, 2, 4, 3, 0, 2, 3}); }
Tensor offsets() { return longs({0, 3, 3, 4, 6, 7, 8}); }

Options with_tables(Options options) {
  options.tables = {{4, 6}, {5, options.pooling_mode == PoolingMode::kNone ? 6 : 4}};
  options.feature_table_map = {0, 1, 0};
  return options;
}

Module make(const Options& options, uint64_t seed = 0) {
  torch::manual_seed(seed);
  Module module(with_tables(options));
  module->init_embedding_weights_uniform(-1, 1);
  return module;
}

// A module with one row of one element, which is 1.
Module make_scalar(const OptimizerOptions& optimizer) {
  Module module(Options{.tables = {{1, 1}}, .optimizer = optimizer});
  module->split_embedding_weights()[0].fill_(1);
  return module;
}

Tensor read_scalar(Module& module) { return module(longs({0}), longs({0, 1})).sum(); }

void train(Module& module, int steps) {
  for (int step = 0; step < steps; ++step) module(indices(), offsets()).square().sum().backward();
}

void expect_same_bits(const Module& actual, const Module& expected) {
  const auto buffers = expected->named_buffers();
  for (const auto& item : actual->named_buffers()) {
    EXPECT_EQ(item->scalar_type(), buffers[item.key()].scalar_type()) << item.key();
    EXPECT_TRUE(item->equal(buffers[item.key()])) << item.key();
  }
}

// The same tables as dense parameters.
struct Dense {
  explicit Dense(const Module& module) : options(module->options()) {
    for (const Tensor& view : module->split_embedding_weights()) {
      tables.push_back(view.to(at::kDouble).requires_grad_());
    }
  }

  // The output of each feature.
  [[nodiscard]] std::vector<Tensor> features(const Tensor& sample_weights = at::ones({8})) const {
    std::vector<Tensor> outputs;
    for (int64_t bag = 0; bag < 6; ++bag) {
      const auto begin = offsets()[bag].item<int64_t>();
      const auto end = offsets()[bag + 1].item<int64_t>();
      const Tensor& table = tables[options.feature_table_map[bag / 2]];
      Tensor rows = table.index_select(0, indices().slice(0, begin, end)) *
                    sample_weights.slice(0, begin, end).unsqueeze(1);
      if (options.pooling_mode == PoolingMode::kMean)
        rows = rows / std::max<int64_t>(end - begin, 1);
      outputs.push_back(options.pooling_mode == PoolingMode::kNone ? rows : rows.sum(0, true));
    }
    return {at::cat({outputs[0], outputs[1]}), at::cat({outputs[2], outputs[3]}),
            at::cat({outputs[4], outputs[5]})};
  }

  void expect_sgd_step(const Module& module, double tolerance = 1e-5) const {
    for (size_t i = 0; i < tables.size(); ++i) {
      EXPECT_TRUE(is_close(module->split_embedding_weights()[i],
                           tables[i] - options.optimizer.learning_rate * tables[i].grad(),
                           tolerance));
    }
  }

  Options options;
  std::vector<Tensor> tables;
};

void expect_same_forward_then_backward(const Tensor& actual, const Tensor& expected,
                                       double tolerance = 1e-5) {
  ASSERT_TRUE(is_close(actual, expected, tolerance));
  const Tensor gradient = at::randn_like(actual);
  actual.backward(gradient);
  expected.backward(gradient.to(at::kDouble));
}

TEST(Module, MatchesDenseTablesInEveryPoolingModeAndDtype) {
  for (const auto mode : {PoolingMode::kSum, PoolingMode::kMean, PoolingMode::kNone}) {
    for (const auto& [dtype, tolerance] : {std::pair(at::kFloat, 1e-5), std::pair(at::kHalf, 1e-3),
                                           std::pair(at::kBFloat16, 1e-2)}) {
      Module module = make({.optimizer = {.learning_rate = 0.5},
                            .pooling_mode = mode,
                            .weights_dtype = dtype,
                            .output_dtype = dtype});
      const Dense dense(module);
      const Tensor output = module(indices(), offsets().to(at::kInt));
      EXPECT_EQ(output.scalar_type(), dtype);
      EXPECT_EQ(module->split_embedding_weights()[0].scalar_type(), dtype);
      expect_same_forward_then_backward(
          output, at::cat(dense.features(), mode == PoolingMode::kNone ? 0 : 1), tolerance);
      dense.expect_sgd_step(module, tolerance);
    }
  }
}

TEST(Module, PerSampleWeightsGetTheGradientOfTheRowsBeforeTheUpdate) {
  Module module = make({.optimizer = {.learning_rate = 0.5}});
  const Dense dense(module);
  const Tensor weights = at::randn({8}).requires_grad_();
  const Tensor dense_weights = weights.detach().clone().requires_grad_();
  const Tensor output =
      module->forward(indices(), offsets(),
                      {.per_sample_weights = weights, .feature_requires_grad = longs({1, 0, 1})});
  expect_same_forward_then_backward(output, at::cat(dense.features(dense_weights), 1));
  dense.expect_sgd_step(module);
  EXPECT_TRUE(is_close(weights.grad(), dense_weights.grad() * floats({1, 1, 1, 0, 0, 0, 1, 1})));
}

TEST(Module, FrozenTablesStillGivePerSampleWeightsAGradient) {
  Module module = make_scalar({});
  module->parameters()[0].set_requires_grad(false);
  const Tensor weight = at::ones({1}, at::kHalf).requires_grad_();
  module->forward(longs({0}), longs({0, 1}), {.per_sample_weights = weight}).mul(3).backward();
  EXPECT_EQ(weight.grad().item<float>(), 3);
  EXPECT_EQ(read_scalar(module).item<float>(), 1);
  EXPECT_EQ(module->optimizer_step(), 0);
}

TEST(Module, ASecondDerivativeThroughPerSampleWeightsIsRefused) {
  Module module = make_scalar({});
  const Tensor weight = at::ones({1}).requires_grad_();
  const Tensor output = module->forward(longs({0}), longs({0, 1}), {.per_sample_weights = weight});
  EXPECT_THAT(error_of([&] { output.sum().backward({}, true, /*create_graph=*/true); }),
              HasSubstr("create_graph"));
  EXPECT_EQ(module->optimizer_step(), 0);
}

TEST(Module, VariableBatchesAreRankMajor) {
  Module module = make({.optimizer = {.learning_rate = 0.5}});
  const Dense dense(module);
  const auto features = dense.features();
  expect_same_forward_then_backward(
      module->forward(indices(), offsets(),
                      {.batch_size_per_feature_per_rank = {{1, 1}, {0, 2}, {2, 0}}}),
      at::cat({features[0][0], features[2].flatten(), features[0][1], features[1].flatten()}));
  dense.expect_sgd_step(module);
  EXPECT_THAT(error_of([&] {
                module->forward(indices(), offsets(),
                                {.batch_size_per_feature_per_rank = {{1, 1}, {2}, {1, 1, 0}}});
              }),
              HasSubstr("one size per rank"));
}

TEST(Module, NoOptimizerAccumulatesACoalescedFloatGradient) {
  for (const auto dtype : {at::kFloat, at::kHalf, at::kBFloat16}) {
    Module module = make({.optimizer = {.name = "none"}, .weights_dtype = dtype});
    const Dense dense(module);
    const Tensor weights = module->named_parameters()["weights"];
    for (int round = 0; round < 2; ++round) {
      expect_same_forward_then_backward(module(indices(), offsets()), at::cat(dense.features(), 1));
      EXPECT_TRUE(weights.grad().is_coalesced());
      EXPECT_EQ(weights.grad().scalar_type(), at::kFloat);
      EXPECT_EQ(weights.grad()._nnz(), 3 * 3 + 3 * 2);  // rows times entries per row
      EXPECT_TRUE(is_close(
          weights.grad().to_dense(),
          at::cat({dense.tables[0].grad().view({-1, 2}), dense.tables[1].grad().view({-1, 2})})));
    }
  }
}

TEST(Module, EachOptimizerGetsItsOwnOptions) {
  // The weight, from 1, after gradients of 2 and then -1 at a learning rate of 1.
  const double adagrad = 1 - 2 / (std::sqrt(5 + 4) + 1) + 1 / (std::sqrt(5 + 4 + 1) + 1);
  // With alpha 3/4, RMSprop's average is 1 both times.
  // With betas 1/2 and 3/4, the unbiased means are 2 and then 0.
  const double adam = (1 - 2.0 / (2 + 1) - 0.125) * (1 - 0.125);
  const std::pair<OptimizerOptions, double> cases[] = {
      {{.name = "exact_sgd", .max_gradient = 1.5}, 1 - 1.5 + 1},
      {{.name = "exact_sgd", .max_norm = 0.25}, 0.25},
      {{.weight_decay = 0.5, .weight_decay_mode = WeightDecayMode::kL2}, -1.5 + 1.75},
      {{.weight_decay = 0.25, .weight_decay_mode = WeightDecayMode::kDecouple}, -1.25 * 0.75 + 1},
      {{.name = "exact_adagrad", .eps = 1, .initial_accumulator_value = 5}, adagrad},
      {{.name = "exact_row_wise_adagrad", .eps = 1, .initial_accumulator_value = 5}, adagrad},
      {{.name = "adam", .eps = 1, .beta1 = 0.5, .beta2 = 0.75, .weight_decay = 0.125}, adam},
      {{.name = "rmsprop", .eps = 1, .hyper_parameters = {{"alpha", 0.75}}}, 0 + 0.5},
      {{.name = "lars_sgd", .eta = 0.25, .momentum = 0.5}, 0.75 - (0.125 - 0.25 * 0.75)}};
  for (auto [optimizer, expected] : cases) {
    optimizer.learning_rate = 1;
    Module module = make_scalar(optimizer);
    for (const double gradient : {2, -1}) read_scalar(module).mul(gradient).backward();
    EXPECT_NEAR(read_scalar(module).item<double>(), expected, 1e-6) << optimizer.name;
  }
}

TEST(Module, StatesFollowTheRulesDeclaration) {
  const Module module = make({.optimizer = {.name = "partial_row_wise_adam",
                                            .weight_decay_mode = WeightDecayMode::kDecoupleGlobal,
                                            .state_dtypes = {{"momentum1", at::kBFloat16}}}});
  const auto states = module->split_optimizer_states();
  std::vector<std::string> described;
  for (const Tensor& state : states[1]) described.push_back(c10::str(state.dtype(), state.sizes()));
  EXPECT_THAT(described,
              testing::ElementsAre(HasSubstr("BFloat16[5, 4]"), "float[5]", "long int[5]"));
}

TEST(Module, GlobalDecayIsReadInEvalModeToo) {
  Module module = make_scalar({.learning_rate = 1,
                               .weight_decay = 0.5,
                               .weight_decay_mode = WeightDecayMode::kDecoupleGlobal,
                               .lower_bound = 0.2});
  read_scalar(module).mul(0).backward();
  module->set_optimizer_step(3);
  EXPECT_FLOAT_EQ(read_scalar(module).item<float>(), 0.5 * 0.25);
  module->set_optimizer_step(9);
  EXPECT_FLOAT_EQ(read_scalar(module).item<float>(), 0.5 * 0.2);
  module->eval();
  EXPECT_FLOAT_EQ(read_scalar(module).item<float>(), 0.5 * 0.2);
  module->train();
  module->init_embedding_weights_uniform(1, 1);
  EXPECT_FLOAT_EQ(read_scalar(module).item<float>(), 1);
}

TEST(Module, EachBackwardIsAStepAtTheRateOfItsForward) {
  Module module = make_scalar({.learning_rate = 0.25});
  const Tensor first = read_scalar(module);
  module->set_learning_rate(0.125);
  const Tensor second = read_scalar(module);
  module->set_learning_rate(100);
  first.backward({}, /*retain_graph=*/true);
  first.backward();
  second.backward();
  EXPECT_EQ(read_scalar(module).item<float>(), 1 - 0.25 - 0.25 - 0.125);
  EXPECT_EQ(module->optimizer_step(), 3);
}

TEST(Module, StochasticRoundingKeepsSmallSteps) {
  for (const bool stochastic : {true, false}) {
    Module module(Options{.tables = {{1, 4096}},
                          .optimizer = {.learning_rate = 1e-4, .stochastic_rounding = stochastic},
                          .weights_dtype = at::kHalf});
    module->split_embedding_weights()[0].fill_(1);
    for (int step = 0; step < 100; ++step) read_scalar(module).backward();
    EXPECT_NEAR(read_scalar(module).item<double>() / 4096, stochastic ? 0.99 : 1, 2e-4);
  }
}

TEST(Module, RunsWithoutAutograd) {
  Module module = make_scalar({});
  const c10::InferenceMode inference;
  EXPECT_FALSE(read_scalar(module).requires_grad());
  EXPECT_EQ(read_scalar(module).item<float>(), 1);
}

TEST(Module, NoticesIndicesChangedBeforeBackward) {
  Module module = make({});
  const Tensor ids = indices();
  const Tensor loss = module(ids, offsets()).sum();
  ids.zero_();
  EXPECT_THAT(error_of([&] { loss.backward(); }), HasSubstr("modified by an inplace operation"));
}

TEST(Module, BoundsModes) {
  const Tensor bad = indices().masked_fill(indices() == 0, 99);  // read as row 0 again
  for (const auto mode : {BoundsCheckMode::kWarning, BoundsCheckMode::kIgnore}) {
    Module module = make({.bounds_check_mode = mode});
    EXPECT_TRUE(module(bad, offsets()).equal(module(indices(), offsets())));
    EXPECT_EQ(module->bounds_check_warning(), mode == BoundsCheckMode::kWarning ? 2 : 0);
  }
  EXPECT_THAT(
      error_of([&] { make({.bounds_check_mode = BoundsCheckMode::kFatal})(bad, offsets()); }),
      HasSubstr("index 99 at position 0"));
}

TEST(Module, ByDefaultABadIndexRaisesAndIsNoStep) {
  Module module = make({});
  EXPECT_THAT(error_of([&] {
                module(indices().masked_fill(indices() == 0, 99), offsets()).sum().backward();
                EXPECT_GE(module->optimizer_step(), 0);
              }),
              HasSubstr("index 99 at position 0"));
  EXPECT_EQ(module->optimizer_step(), 0);
}

TEST(Module, MakesNoUpdateThatNobodyAskedFor) {
  Module module = make({});
  const Tensor weights = at::ones_like(indices(), at::kFloat).requires_grad_();
  const Tensor loss = module(indices(), offsets(), ForwardOptions{weights}).sum();
  EXPECT_EQ(torch::autograd::grad({loss}, {weights})[0].sizes(), weights.sizes());
  module->eval();
  EXPECT_THAT(error_of([&] { module(indices(), offsets()).sum().backward(); }),
              HasSubstr("train()"));
  EXPECT_EQ(module->optimizer_step(), 0);
}

TEST(Module, RefusesBadOptionsByNameWhenItIsMade) {
  const std::pair<OptimizerOptions, const char*> optimizers[] = {
      {{.name = "adamax"}, "unknown optimizer 'adamax'"},
      {{.learning_rate = -1}, "learning_rate is -1"},
      {{.name = "none", .learning_rate = 1}, "learning_rate has no effect"},
      {{.name = "adam", .beta1 = 1}, "beta1 is 1"},
      {{.momentum = 0.5}, "momentum has no effect"},
      {{.hyper_parameters = {{"alpha", 0.5}}}, "alpha has no effect"},
      {{.name = "adam", .eps = 1, .hyper_parameters = {{"eps", 2}}}, "eps is given both"},
      {{.initial_accumulator_value = 1}, "initial_accumulator_value has no effect"},
      {{.weight_decay = 0.1}, "weight_decay has no effect"},
      {{.name = "adam", .weight_decay_mode = WeightDecayMode::kL2}, "take weight_decay_mode"},
      {{.name = "none", .weight_decay_mode = WeightDecayMode::kL2}, "weight_decay_mode has no"},
      {{.start_iter = 1}, "start_iter and lower_bound need"},
      {{.name = "none", .max_norm = 1}, "max_norm has no effect"},
      {{.name = "none", .max_gradient = -1}, "max_gradient is -1"},
      {{.state_dtypes = {{"momentum1", at::kFloat}}}, "state_dtypes[momentum1] has no effect"},
      {{.name = "adam", .state_dtypes = {{"momentum2", at::kHalf}}}, "momentum2 must be float32"}};
  for (const auto& entry : optimizers) {
    EXPECT_THAT(error_of([&] { make_scalar(entry.first); }), HasSubstr(entry.second));
  }
  const std::pair<Options, const char*> layouts[] = {
      {{}, "at least one table"},
      {{.tables = {{1, 1}, {-1, 4}}}, "table 1 cannot have -1 rows"},
      {{.tables = {{1, 1}}, .feature_table_map = {1}}, "feature 0 uses table 1"},
      {{.tables = {{1, 1}, {1, 2}}, .pooling_mode = PoolingMode::kNone}, "needs equal dims"},
      {{.tables = {{1, 1}}, .weights_dtype = at::kDouble}, "weights must be float32"},
      {{.tables = {{1, 1}}, .output_dtype = at::kLong}, "output_dtype must be float32"}};
  for (const auto& entry : layouts) {
    EXPECT_THAT(error_of([&] { const Module module(entry.first); }), HasSubstr(entry.second));
  }
}

Options with_every_kind_of_state() {
  return {.optimizer = {.name = "partial_row_wise_adam",
                        .weight_decay = 0.1,
                        .weight_decay_mode = WeightDecayMode::kDecoupleGlobal},
          .weights_dtype = at::kHalf};
}

struct Parent : torch::nn::Cloneable<Parent> {
  explicit Parent(Options options) : options(std::move(options)) { Parent::reset(); }
  void reset() override { bags = register_module("bags", make(options)); }

  Options options;
  TableBatchedEmbeddingBags bags = nullptr;
};

TEST(Module, ACastOfItsParentChangesOnlyTheOutput) {
  Parent parent(with_every_kind_of_state());
  Module untouched = make(with_every_kind_of_state());
  train(parent.bags, 2);
  train(untouched, 2);
  parent.to(at::kHalf);
  parent.to(at::kCPU, at::kBFloat16);
  parent.to(at::kDouble);
  expect_same_bits(parent.bags, untouched);
  EXPECT_EQ(parent.bags(indices(), offsets()).scalar_type(), at::kBFloat16);
}

// To the device that TBE_TEST_DEVICE names and back; without it, the module stays on the CPU.
TEST(Module, TrainingGoesOnAfterAMove) {
  const char* name = std::getenv("TBE_TEST_DEVICE");
  const at::Device device(name == nullptr ? "cpu" : name);
  Options options = with_every_kind_of_state();
  options.weights_dtype = at::kFloat;
  Module moved = make(options);
  Module unmoved = make(options);
  train(unmoved, 3);

  train(moved, 1);
  moved->to(device);
  moved(indices().to(device), offsets().to(device)).square().sum().backward();
  moved->to(at::kCPU);
  train(moved, 1);
  EXPECT_TRUE(is_close(moved(indices(), offsets()), unmoved(indices(), offsets())));
}

// Torch cannot move a module's tensors to meta in place.
TEST(Module, AMoveThatFailsChangesNothing) {
  Module module = make(with_every_kind_of_state());
  EXPECT_THROW(module->to(at::kMeta), c10::Error);
  EXPECT_TRUE(module->options().device.is_cpu());
  expect_same_bits(module, make(with_every_kind_of_state()));
}

TEST(Module, ACloneOfItsParentTrainsAlikeAndApart) {
  Parent parent(with_every_kind_of_state());
  train(parent.bags, 2);
  const auto copy = std::dynamic_pointer_cast<Parent>(parent.clone());
  train(parent.bags, 2);
  EXPECT_EQ(copy->bags->optimizer_step(), 2);
  train(copy->bags, 2);
  expect_same_bits(copy->bags, parent.bags);
}

void transfer(const Module& source, Module& target) {
  std::stringstream stream;
  torch::save(source, stream);
  torch::load(target, stream);
}

TEST(Module, TrainingGoesOnFromAnArchiveWithTheSameBits) {
  std::vector<Options> cases = {with_every_kind_of_state()};
  for (const char* name : {"exact_sgd", "exact_adagrad", "exact_row_wise_adagrad", "adam", "lamb",
                           "partial_row_wise_lamb", "lars_sgd", "ftrl", "rmsprop", "none"}) {
    cases.push_back({.optimizer = {.name = name}, .weights_dtype = at::kHalf});
  }
  for (const Options& options : cases) {
    SCOPED_TRACE(options.optimizer.name);
    Module original = make(options);
    Module resumed = make(options, /*seed=*/1);
    if (options.optimizer.name != "none") original->set_learning_rate(0.03);
    train(original, 5);
    transfer(original, resumed);
    train(original, 5);
    train(resumed, 5);
    expect_same_bits(resumed, original);
    EXPECT_TRUE(resumed(indices(), offsets()).equal(original(indices(), offsets())));
    EXPECT_EQ(resumed->options().optimizer.learning_rate,
              original->options().optimizer.learning_rate);
  }
}

TEST(Module, AnArchiveThatDoesNotFitChangesNothing) {
  const Options options = {.optimizer = {.name = "adam"}};
  const std::pair<Options, const char*> cases[] = {
      {{.optimizer = {.name = "lamb"}}, "the archive has lamb, but this module has adam"},
      {{.optimizer = {.name = "adam"}, .pooling_mode = PoolingMode::kNone},
       "table 1: the archive has 5 x 6, but this module has 5 x 4"},
      {{.optimizer = {.name = "adam", .weight_decay_mode = WeightDecayMode::kDecoupleGlobal}},
       "prev_iter"},
      {{.optimizer = {.name = "adam", .state_dtypes = {{"momentum2", at::kBFloat16}}}},
       "dtype of momentum2"}};
  Module module = make(options);
  for (const auto& entry : cases) {
    EXPECT_THAT(error_of([&] { transfer(make(entry.first, /*seed=*/1), module); }),
                HasSubstr(entry.second));
  }
  expect_same_bits(module, make(options));
}

TEST(Module, RefusesAnotherFormatVersion) {
  std::stringstream stream;
  torch::serialize::OutputArchive archive;
  archive.write("format_version", c10::IValue(2));
  archive.save_to(stream);
  Module module = make({});
  EXPECT_THAT(error_of([&] { torch::load(module, stream); }),
              HasSubstr("format version: the archive has 2"));
}

}  // namespace
}  // namespace tbe::test
