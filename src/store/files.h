// Changes to the file system that survive a power cut. They throw filesystem_error.
#pragma once

#include <cerrno>
#include <filesystem>
#include <string>

#include "core/portability.h"

namespace tbe::store {

[[noreturn]] TBE_EXPORT void fail(const char* action, const std::filesystem::path& path,
                                  int error = errno);

// For a file or a directory.
TBE_EXPORT void sync(const std::filesystem::path& path);

// With its parents, like mkdir -p.
TBE_EXPORT void create_durably(const std::filesystem::path& directory);

// To a new file. Unlike std::filesystem::copy_file, it gives the reason for a failed write.
TBE_EXPORT void copy_durably(const std::filesystem::path& file, const std::filesystem::path& copy);

// A crash leaves the old file or the new one, whole.
TBE_EXPORT void replace_durably(const std::filesystem::path& file, const std::string& text);

}  // namespace tbe::store
