#include "siblings.h"

#include <dlfcn.h>

#include <string>

namespace tbe {

void* open_sibling_library(const char* name) {
  Dl_info self = {};
  dladdr(reinterpret_cast<const void*>(&open_sibling_library), &self);
  const std::string path = self.dli_fname;
  return dlopen((path.substr(0, path.rfind('/') + 1) + name).c_str(), RTLD_NOW);
}

}  // namespace tbe
