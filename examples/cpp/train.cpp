// Trains a small click model on synthetic data.
//
//   train [OPTIMIZER [FILE [START]]]
//
// FILE gets (first weights, batches, last weights), for Python's torch.load. START is a model that
// Python saved with torch.save(dict(model.state_dict()), START); its `bags` go on training here.
#include <tbe/module.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>
#include <torch/utils.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

namespace {

constexpr int64_t kUsers = 200;
constexpr int64_t kItems = 100;
constexpr int64_t kBatchSize = 128;
constexpr int kSteps = 200;

tbe::OptimizerOptions optimizer_named(const std::string& name) {
  if (name == "none") return {.name = name};  // leaves the tables to the dense optimizer
  return {.name = name, .learning_rate = 0.1};
}

struct ClickModel : torch::nn::Module {
  explicit ClickModel(const tbe::OptimizerOptions& optimizer) {
    const tbe::TableBatchedEmbeddingBagsOptions options = {
        .tables = {{.rows = kUsers, .dim = 16}, {.rows = kItems, .dim = 8}},
        .optimizer = optimizer,
        .pooling_mode = tbe::PoolingMode::kMean,
    };
    bags = register_module("bags", tbe::TableBatchedEmbeddingBags(options));
    bags->init_embedding_weights_uniform(-0.1, 0.1);
    head = register_module("head", torch::nn::Linear(16 + 8, 1));
  }

  torch::Tensor forward(const torch::Tensor& indices, const torch::Tensor& offsets) {
    return head(bags(indices, offsets)).squeeze(1);
  }

  tbe::TableBatchedEmbeddingBags bags = nullptr;
  torch::nn::Linear head = nullptr;
};

struct Batch {
  torch::Tensor indices;
  torch::Tensor offsets;
  torch::Tensor labels;
};

// A sample is one user and one to four items. It is a click if their hidden scores add up above 0.
class Clicks {
 public:
  [[nodiscard]] Batch next() const {
    const auto users = torch::randint(kUsers, {kBatchSize}, torch::kLong);
    const auto lengths = torch::randint(1, 5, {kBatchSize}, torch::kLong);
    const auto sample_of_item = torch::repeat_interleave(lengths);
    const auto items = torch::randint_like(sample_of_item, kItems);
    const auto scores =
        user_scores_.take(users).index_add(0, sample_of_item, item_scores_.take(items));

    // Feature by feature: first every sample's user, then every sample's items.
    const auto user_offsets = torch::arange(kBatchSize + 1);
    return {torch::cat({users, items}), torch::cat({user_offsets, kBatchSize + lengths.cumsum(0)}),
            (scores > 0).to(torch::kFloat)};
  }

 private:
  torch::Tensor user_scores_ = torch::randn({kUsers});
  torch::Tensor item_scores_ = torch::randn({kItems});
};

std::vector<Batch> train(ClickModel& model) {
  const Clicks clicks;
  std::vector<Batch> batches;
  torch::optim::SGD dense_optimizer(model.parameters(), /*lr=*/0.5);
  for (int step = 0; step <= kSteps; ++step) {
    const auto& [indices, offsets, labels] = batches.emplace_back(clicks.next());
    const auto loss =
        torch::binary_cross_entropy_with_logits(model.forward(indices, offsets), labels);
    dense_optimizer.zero_grad();
    loss.backward();  // updates the tables
    dense_optimizer.step();
    if (step % 50 == 0) std::cout << "step " << step << ": loss " << loss.item<float>() << '\n';
  }
  return batches;
}

c10::IValue copy_weights(const ClickModel& model) {
  const auto tables = model.bags->split_embedding_weights();
  return std::tuple(tables[0].clone(), tables[1].clone(), model.head->weight.detach().clone(),
                    model.head->bias.detach().clone());
}

c10::IValue as_tuples(const std::vector<Batch>& batches) {
  std::vector<c10::IValue> tuples;
  tuples.reserve(batches.size());
  for (const auto& [indices, offsets, labels] : batches) {
    tuples.emplace_back(std::tuple(indices, offsets, labels));
  }
  return c10::ivalue::Tuple::create(std::move(tuples));
}

void write(const std::string& path, const c10::IValue& value) {
  const std::vector<char> bytes = torch::pickle_save(value);
  std::ofstream file(path, std::ios::binary);
  file.write(bytes.data(), static_cast<std::streamsize>(bytes.size())).flush();
  if (!file) throw std::runtime_error("cannot write " + path);
}

void load_tables(ClickModel& model, const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path);
  const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  model.bags->load_state_dict(torch::pickle_load(bytes), "bags.");
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc > 4) throw std::invalid_argument("usage: train [OPTIMIZER [FILE [START]]]");
  torch::manual_seed(0);
  ClickModel model(optimizer_named(argc > 1 ? argv[1] : "exact_row_wise_adagrad"));
  if (argc > 3) load_tables(model, argv[3]);
  const c10::IValue first_weights = copy_weights(model);
  const std::vector<Batch> batches = train(model);
  if (argc > 2) write(argv[2], std::tuple(first_weights, as_tuples(batches), copy_weights(model)));
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
