// Looks up served tables that Python saved. It needs neither Python nor LibTorch.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace tbe::serving {

struct Feature {
  std::string name;  // where features have no names, its position: "0", "1", ...
  std::string table;
  int dim = 0;
  bool is_pooled = true;  // if not, each id has an output row of its own
};

// Bag b has the ids from offsets[b] up to offsets[b + 1]. The first offset is 0, and the last is
// the number of ids.
struct Bags {
  const int64_t* ids = nullptr;
  const int64_t* offsets = nullptr;
  int64_t count = 0;
  const float* weights = nullptr;  // if given, a factor for each id
};

// A file that is mapped, and so shared with every other process that has loaded it. Any number of
// threads may look up at once, each on its own thread alone. Copies share the mapping.
//
// A file that cannot be read throws std::filesystem::filesystem_error. A damaged one, and bad
// input, throw std::invalid_argument.
class Tables {
 public:
  // Reads only a small part of the file. Lookups check the rest as they come to it.
  explicit Tables(const std::string& path);

  [[nodiscard]] const std::vector<Feature>& features() const;

  // The position in features() of the one with that name.
  [[nodiscard]] int find_feature(const std::string& name) const;

  // Writes `dim` values for each bag or, if the feature is not pooled, for each id.
  void lookup(int feature, const Bags& bags, float* output) const;

  [[nodiscard]] std::vector<float> lookup(const std::string& feature,
                                          const std::vector<std::vector<int64_t>>& bags) const;

  // Reads the whole file, and throws if any of it is damaged.
  void verify() const;

 private:
  class File;
  std::shared_ptr<File> file_;
};

}  // namespace tbe::serving
#pragma GCC visibility pop
