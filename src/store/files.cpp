#include "store/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <fstream>
#include <system_error>
#include <vector>

namespace tbe::store {

namespace fs = std::filesystem;

void sync(const fs::path& path) {
  const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) fail("cannot open", path);
  const int error = ::fsync(file) == 0 ? 0 : errno;
  ::close(file);
  if (error != 0) fail("cannot sync", path, error);
}

void fail(const char* action, const fs::path& path, int error) {
  throw fs::filesystem_error(action, path, std::error_code(error, std::generic_category()));
}

// Without the sync of its parent, a new directory may be gone after a power cut.
void create_durably(const fs::path& directory) {
  const fs::path absolute = fs::absolute(directory);
  fs::path existing = absolute;
  while (!fs::exists(existing)) existing = existing.parent_path();
  fs::create_directories(absolute);
  for (fs::path made = absolute; made != existing; made = made.parent_path()) {
    sync(made.parent_path());
  }
}

void copy_durably(const fs::path& file, const fs::path& copy) {
  std::ifstream input(file, std::ios::binary);
  std::ofstream output(copy, std::ios::binary);
  std::vector<char> buffer(size_t{1} << 16);
  while (input && output) {
    input.read(buffer.data(), static_cast<std::streamsize>(buffer.size()));
    if (!input && !input.eof()) break;
    output.write(buffer.data(), input.gcount());
  }
  if (!output.flush()) fail("cannot write", copy);
  if (!input.eof()) fail("cannot read", file);
  sync(copy);
}

void replace_durably(const fs::path& file, const std::string& text) {
  const fs::path draft = file.string() + ".tmp";
  if (!(std::ofstream(draft) << text << std::flush)) fail("cannot write", draft);
  sync(draft);
  fs::rename(draft, file);
  sync(fs::absolute(file).parent_path());
}

}  // namespace tbe::store
