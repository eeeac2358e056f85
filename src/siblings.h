#pragma once

namespace tbe {

// Loads a library that lies beside libtbe_kernels. Null, with the cause in dlerror(), if it fails.
void* open_sibling_library(const char* name);

}  // namespace tbe
