// Opens a file of served tables. It is in the safetensors format, and its first tensor, the
// directory, repeats in plain integers what a lookup needs. docs/formats.md describes both.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/batch.h"
#include "serving/layout.h"

namespace tbe::serving {

constexpr int64_t kFormatVersion = 1;
constexpr std::string_view kMagic = "TBESERVE";

struct Directory {
  struct NamedTable {
    std::string name;
    std::optional<int64_t> padding;
  };

  struct Feature {
    std::string name;
    int32_t table;
    Pooling pooling;
  };

  bool holds_changes = false;
  bool pads_with_minus_one = false;  // as in a call with indices and offsets
  Layout layout;
  std::vector<NamedTable> tables;
  std::vector<Feature> features;
};

// Checks the header, the directory and a fixed number of other blocks. `is_checked` is as for a
// BlockChecker. Throws, with the cause, if the file is of another kind, cut short or damaged.
TBE_EXPORT Directory open_file(std::string_view file, uint8_t* is_checked);

// Checks the blocks that the bytes from `begin` up to `end` lie in. It uses no other thread, since
// a server that forks afterwards would hang in a pool of OpenMP that had been started.
TBE_EXPORT void verify_file(std::string_view file, uint8_t* is_checked, int64_t begin, int64_t end);

}  // namespace tbe::serving
