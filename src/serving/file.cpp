#include "serving/file.h"

#include "core/errors.h"
#include "serving/checksums.h"

namespace tbe::serving {
namespace {

// So a small file is checked whole, and a large hole in any file is found at once.
constexpr int64_t kBlocksCheckedAtOpening = 64;

constexpr int64_t kWordBytes = sizeof(int64_t);

// Hands out the file's bytes in order, each after the check of its block.
class Reader {
 public:
  Reader(std::string_view file, BlockChecker& checker) : file_(file), checker_(checker) {}

  std::string_view take(int64_t bytes) {
    require(0 <= bytes && bytes <= static_cast<int64_t>(file_.size()) - position_,
            "the file is damaged: its directory goes past its end");
    for (int64_t done = 0; done < bytes; done += kBlockBytes) {
      checker_.check(file_.data() + position_ + done, lesser(bytes - done, kBlockBytes));
    }
    checker_.throw_if_damaged();
    position_ += bytes;
    return file_.substr(position_ - bytes, bytes);
  }

  const int64_t* words(int64_t count) {
    return reinterpret_cast<const int64_t*>(take(count * kWordBytes).data());
  }

  int64_t word() { return *words(1); }

  std::string text() {
    const int64_t bytes = word();
    const std::string_view result = take(bytes);
    take(-bytes & (kWordBytes - 1));
    return std::string(result);
  }

 private:
  std::string_view file_;
  BlockChecker& checker_;
  int64_t position_ = 0;
};

// The checksums can be found only in a file that is whole, so these three are read without them.
// Returns where they end.
int64_t check_kind_version_and_size(std::string_view file) {
  const auto size = static_cast<int64_t>(file.size());
  const auto word_at = [&](int64_t offset) {
    return *reinterpret_cast<const int64_t*>(file.data() + offset);
  };
  constexpr const char* kOtherKind = "the file holds no served tables, or its start is damaged";
  require(size > kWordBytes && file[kWordBytes] == '{', kOtherKind);
  const int64_t header_bytes = word_at(0);
  require(0 <= header_bytes && header_bytes % kWordBytes == 0, kOtherKind);
  require(header_bytes <= size - 4 * kWordBytes,
          "the file is cut short or damaged: it ends inside its header");
  const int64_t start = kWordBytes + header_bytes;
  require(file.substr(start, kWordBytes) == kMagic, kOtherKind);
  const int64_t version = word_at(start + kWordBytes);
  require(version == kFormatVersion, "the file has format version ", version,
          ", but this release reads up to ", kFormatVersion,
          "; it is from a later one, or damaged");
  const int64_t written = word_at(start + 2 * kWordBytes);
  require(written == size, "the file is ", size < written ? "cut short or " : "",
          "damaged: it has ", size, " bytes, and was written with ", written);
  return start + 3 * kWordBytes;
}

}  // namespace

Directory open_file(std::string_view file, uint8_t* is_checked) {
  const int64_t start = check_kind_version_and_size(file);
  const auto size = static_cast<int64_t>(file.size());
  BlockChecker checker(file, is_checked);
  for (int64_t sample = 0; sample < kBlocksCheckedAtOpening; ++sample) {
    checker.check_block(sample * (count_blocks(size) - 1) / (kBlocksCheckedAtOpening - 1));
  }
  Reader reader(file, checker);
  reader.take(start);

  Directory directory;
  directory.holds_changes = reader.word() != 0;
  directory.pads_with_minus_one = reader.word() != 0;
  for (int64_t left = reader.word(); left > 0; --left) {
    add_table(directory.layout, reader.words(kTableColumns + kLayerColumns), {file});
    const int64_t* padding = reader.words(2);
    directory.tables.push_back(
        {reader.text(), padding[0] != 0 ? std::optional(padding[1]) : std::nullopt});
  }
  for (int64_t left = reader.word(); left > 0; --left) {
    const auto table = static_cast<uint64_t>(reader.word());
    const auto pooling = static_cast<uint64_t>(reader.word());
    require(table < directory.tables.size() && pooling <= uint64_t{2},
            "the file is damaged: a feature has table ", table, " and pooling ", pooling);
    directory.features.push_back(
        {reader.text(), static_cast<int32_t>(table), static_cast<Pooling>(pooling)});
  }
  return directory;
}

void verify_file(std::string_view file, uint8_t* is_checked, int64_t begin, int64_t end) {
  const auto size = static_cast<int64_t>(file.size());
  BlockChecker checker(file, is_checked);
  const int64_t end_block = lesser(divide_up(end, kBlockBytes), count_blocks(size));
  for (int64_t block = begin / kBlockBytes; block < end_block; ++block) checker.check_block(block);
  checker.throw_if_damaged();
}

}  // namespace tbe::serving
