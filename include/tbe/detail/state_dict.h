// Finds the tables in a state dict of Python's TableBatchedEmbeddingBags; see docs/formats.md.
#pragma once

#include <ATen/core/ivalue.h>

#include <array>
#include <map>
#include <string>
#include <vector>

#include "tbe/detail/quantity.h"

namespace tbe::detail {

class StateDict {
 public:
  // Throws unless the dict is of these tables and this optimizer.
  StateDict(const c10::IValue& dict, const std::string& prefix,
            const TableBatchedEmbeddingBagsOptions& options)
      : tables_(options.tables) {
    TORCH_CHECK_VALUE(dict.isGenericDict(), "a state dict must be a dict, not ", dict.tagKind());
    for (const auto& entry : dict.toGenericDict()) {
      if (entry.key().isString() && entry.key().toStringRef().starts_with(prefix) &&
          entry.value().isTensor()) {
        entries_[entry.key().toStringRef().substr(prefix.size())] = entry.value().toTensor();
      }
    }
    const auto version = scalar("_format_version").toLong();
    TORCH_CHECK_VALUE(1 <= version && version <= kNewestVersion, "the state dict has version ",
                      version, ", and this release reads 1 to ", kNewestVersion);
    const std::string optimizer = optimizer_name();
    TORCH_CHECK_VALUE(optimizer == options.optimizer.name, "the state dict is of optimizer ",
                      optimizer, ", the module of ", options.optimizer.name);
    read_specs();
  }

  [[nodiscard]] bool has(const Quantity& quantity) const {
    return entries_.contains(quantity.name + suffixes_.front());
  }

  [[nodiscard]] at::Scalar scalar(const std::string& key) const { return tensor(key).item(); }

  // A flat view of each table. Python has a buffer for each location, with its tables in order.
  [[nodiscard]] std::vector<at::Tensor> views(const Quantity& quantity) const {
    std::map<std::string, int64_t> ends;
    std::vector<at::Tensor> views;
    for (size_t i = 0; i < tables_.size(); ++i) {
      const std::string key = quantity.name + suffixes_[i];
      const at::Tensor buffer = tensor(key).detach().reshape(-1);
      const int64_t size = tables_[i].rows * quantity.width(tables_[i]);
      TORCH_CHECK_VALUE(buffer.scalar_type() == quantity.dtype, key, " is ", buffer.scalar_type(),
                        " in the state dict, but ", quantity.dtype, " in the module");
      TORCH_CHECK_VALUE(size <= buffer.numel() - ends[key], key, " is too short for table ", i);
      views.push_back(buffer.narrow(0, ends[key], size));
      ends[key] += size;
    }
    return views;
  }

 private:
  static constexpr int64_t kNewestVersion = 2;
  // By the value of Python's EmbeddingLocation.
  static constexpr std::array kSuffixes = {"_dev", "_uvm", "_uvm", "_host"};

  [[nodiscard]] const at::Tensor& tensor(const std::string& key) const {
    const auto found = entries_.find(key);
    TORCH_CHECK_VALUE(found != entries_.end(), "the state dict has no ", key);
    return found->second;
  }

  [[nodiscard]] std::string optimizer_name() const {
    const at::Tensor bytes = tensor("_optimizer_name").to(at::kCPU, at::kByte).contiguous();
    const std::string text(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
    return text.substr(0, text.find(' '));
  }

  void read_specs() {
    const at::Tensor& specs = tensor("_table_specs");
    const std::vector<int64_t> shape = {static_cast<int64_t>(tables_.size()), 3};
    TORCH_CHECK_VALUE(specs.sizes() == shape, "_table_specs has shape ", specs.sizes(),
                      ", but the module has ", tables_.size(), " tables");
    for (int64_t i = 0; i < shape[0]; ++i) {
      const auto cell = [&](int64_t column) { return specs[i][column].item<int64_t>(); };
      TORCH_CHECK_VALUE(cell(0) == tables_[i].rows && cell(1) == tables_[i].dim, "table ", i,
                        " is ", cell(0), " x ", cell(1), " in the state dict, but ",
                        tables_[i].rows, " x ", tables_[i].dim, " in the module");
      const auto location = static_cast<uint8_t>(cell(2));  // the rest is a digest of its name
      TORCH_CHECK_VALUE(location < kSuffixes.size(), "table ", i, " has an unknown location");
      suffixes_.emplace_back(kSuffixes[location]);
    }
  }

  std::vector<TableSpec> tables_;
  std::map<std::string, at::Tensor> entries_;
  std::vector<std::string> suffixes_;  // of each table's buffers
};

}  // namespace tbe::detail
