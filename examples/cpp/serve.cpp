// Looks up one feature in tables that Python saved, with neither Python nor LibTorch.
//
//   serve FILE FEATURE BAG...
//
// Each BAG is some ids with spaces between them. It prints a line for each row of the output.
#include <tbe/serving.h>

#include <iostream>
#include <iterator>
#include <limits>
#include <sstream>
#include <stdexcept>

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("usage: serve FILE FEATURE BAG...");
  std::vector<std::vector<int64_t>> bags;
  for (int argument = 3; argument < argc; ++argument) {
    std::istringstream text(argv[argument]);
    bags.emplace_back(std::istream_iterator<int64_t>(text), std::istream_iterator<int64_t>());
    if (!text.eof()) throw std::invalid_argument("not a bag of ids: " + text.str());
  }

  const tbe::serving::Tables tables(argv[1]);
  const std::vector<float> output = tables.lookup(argv[2], bags);

  const size_t dim = tables.features()[tables.find_feature(argv[2])].dim;
  std::cout.precision(std::numeric_limits<float>::max_digits10);
  for (size_t i = 0; i < output.size(); ++i) {
    std::cout << output[i] << ((i + 1) % dim == 0 ? '\n' : ' ');
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
