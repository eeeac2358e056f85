// What tbe/serving.h declares.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <unordered_map>

#include "core/errors.h"
#include "core/size_limits.h"
#include "cpu/backend.h"
#include "host/pages.h"
#include "serving/checksums.h"
#include "serving/file.h"
#include "store/files.h"
#include "tbe/serving.h"

namespace tbe::serving {
namespace {

// A server has threads of its own, so a lookup starts none. The CPU back end asks for nothing else.
class CallingThread final : public Runtime {
 public:
  [[nodiscard]] int thread_count() const override { return 1; }
  void run_workers(int workers, const std::function<void(int)>& work) override {
    for (int worker = 0; worker < workers; ++worker) work(worker);
  }
  [[nodiscard]] int device_index() const override { return 0; }
  [[nodiscard]] void* stream() const override { return nullptr; }
  std::shared_ptr<void> allocate_scratch(size_t /*bytes*/) override { return nullptr; }
  void warn(const std::string& /*message*/) override {}
};

class Mapping {
 public:
  explicit Mapping(const std::string& path) {
    const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (file < 0) store::fail("cannot open", path);
    size_ = ::lseek(file, 0, SEEK_END);
    if (size_ != 0) address_ = ::mmap(nullptr, size_, PROT_READ, MAP_SHARED, file, 0);
    const int error = errno;
    ::close(file);
    if (address_ == MAP_FAILED) store::fail("cannot map", path, error);
    host::prefer_huge_pages(address_, size_);
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { ::munmap(address_, size_); }

  [[nodiscard]] std::string_view bytes() const { return {static_cast<char*>(address_), size_}; }

 private:
  void* address_ = nullptr;
  size_t size_ = 0;
};

// The ids of one feature as the back end takes them: as a dict of features is packed in Python.
struct PackedBags {
  std::vector<int64_t> indices;
  std::vector<int64_t> offsets;
  std::vector<float> weights;
};

}  // namespace

class Tables::File {
 public:
  explicit File(const std::string& path)
      : path_(path),
        mapping_(path),
        is_checked_(count_blocks(static_cast<int64_t>(mapping_.bytes().size()))),
        backend_(cpu::make_backend(*cpu::isa_in_use().kernels)) {
    naming(path_, [&] {
      directory_ = open_file(mapping_.bytes(), is_checked_.data());
      require(!directory_.holds_changes,
              "the file holds changes; apply them in Python, and load what save() then writes");
    });
    for (const Directory::Feature& each : directory_.features) {
      positions.emplace(each.name, features.size());
      features.push_back({each.name, directory_.tables[each.table].name,
                          directory_.layout.tables[each.table].dim,
                          each.pooling != Pooling::kSequence});
    }
  }

  void verify() {
    const auto size = static_cast<int64_t>(mapping_.bytes().size());
    naming(path_, [&] { verify_file(mapping_.bytes(), is_checked_.data(), 0, size); });
  }

  void lookup(int number, const Bags& bags, float* output) {
    require(0 <= number && number < static_cast<int>(features.size()), "feature is ", number,
            "; allowed are 0 to ", features.size() - 1);
    const Directory::Feature& feature = directory_.features[number];
    CallingThread runtime;
    PackedBags packed;
    BlockChecker checker(mapping_.bytes(), is_checked_.data());

    // The batch has only this table, so that a call's time does not depend on the others.
    const ServedTable& table = directory_.layout.served.tables[feature.table];
    const auto layers = directory_.layout.served.layers.begin();
    const ServedTables served = {{{0, table.end_layer - table.first_layer, table.first_rows}},
                                 {layers + table.first_layer, layers + table.end_layer},
                                 &checker};
    Batch batch;
    batch.tables = {directory_.layout.tables[feature.table]};
    batch.served = &served;
    batch.output.data = output;
    try {
      batch.ids = read_bags(feature, bags, packed, runtime);
      batch.segments = fixed_segments(batch.tables, {0}, batch.ids.bags(), batch.ids.pooling,
                                      batch.tables[0].dim);
      backend_->lookup(batch, {}, {BoundsMode::kFatal}, runtime);
    } catch (const std::invalid_argument& error) {
      naming(path_, [&] { checker.throw_if_damaged(); });
      refuse("feature '", feature.name, "' of table '", features[number].table,
             "': ", error.what());
    }
  }

  std::vector<Feature> features;
  std::unordered_map<std::string, int> positions;

 private:
  template <class Body>
  static void naming(const std::string& path, Body&& body) {
    try {
      body();
    } catch (const std::invalid_argument& error) {
      refuse(path, ": ", error.what());
    }
  }

  Ids read_bags(const Directory::Feature& feature, const Bags& bags, PackedBags& packed,
                Runtime& runtime) const {
    require(0 <= bags.count && bags.count <= kMaxBags && bags.offsets != nullptr,
            "there must be 0 to ", kMaxBags, " bags, and one offset more");
    const int64_t count = bags.offsets[bags.count];
    require(0 <= count && count <= kMaxIds, "the last offset is ", count, "; allowed are 0 to ",
            kMaxIds);
    const bool is_sequence = feature.pooling == Pooling::kSequence;
    Ids ids = {{bags.ids, count}, {bags.offsets, bags.count + 1}, bags.weights, feature.pooling};
    if (directory_.pads_with_minus_one) {
      require(!is_sequence || bags.weights == nullptr, "weights need a feature that is pooled");
      return ids;
    }

    const std::optional<int64_t>& padding = directory_.tables[feature.table].padding;
    const bool is_mean = feature.pooling == Pooling::kMean;
    const int64_t bag_count = is_sequence ? count : bags.count;
    packed.indices.resize(count);
    packed.offsets.assign(bag_count + 1, count);
    packed.weights.resize(is_mean ? count : 0);
    backend_->pack_features(
        {{ids.indices, is_sequence ? IntArray{} : ids.offsets, bag_count, 1, padding.value_or(0),
          padding.has_value(), is_mean, 0, packed.indices.data(), packed.offsets.data(),
          is_mean ? packed.weights.data() : nullptr}},
        runtime);
    for (int64_t i = 0; is_mean && bags.weights != nullptr && i < count; ++i) {
      packed.weights[i] *= bags.weights[i];
    }
    return {{packed.indices.data(), count},
            {packed.offsets.data(), bag_count + 1},
            is_mean ? packed.weights.data() : bags.weights};
  }

  std::string path_;
  Mapping mapping_;
  std::vector<uint8_t> is_checked_;
  std::unique_ptr<Backend> backend_;
  Directory directory_;
};

Tables::Tables(const std::string& path) : file_(std::make_shared<File>(path)) {}

const std::vector<Feature>& Tables::features() const { return file_->features; }

int Tables::find_feature(const std::string& name) const {
  const auto found = file_->positions.find(name);
  require(found != file_->positions.end(), "no feature is named '", name, "'");
  return found->second;
}

void Tables::lookup(int feature, const Bags& bags, float* output) const {
  file_->lookup(feature, bags, output);
}

std::vector<float> Tables::lookup(const std::string& feature,
                                  const std::vector<std::vector<int64_t>>& bags) const {
  std::vector<int64_t> ids;
  std::vector<int64_t> offsets = {0};
  for (const std::vector<int64_t>& bag : bags) {
    ids.insert(ids.end(), bag.begin(), bag.end());
    offsets.push_back(static_cast<int64_t>(ids.size()));
  }
  const int number = find_feature(feature);
  const Feature& found = features()[number];
  std::vector<float> output((found.is_pooled ? bags.size() : ids.size()) * found.dim);
  lookup(number, {ids.data(), offsets.data(), static_cast<int64_t>(bags.size())}, output.data());
  return output;
}

void Tables::verify() const { file_->verify(); }

}  // namespace tbe::serving
