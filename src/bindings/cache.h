#pragma once

#include <pybind11/pybind11.h>

namespace tbe {

// To be called after bind_store.
void bind_cache(pybind11::module_& module);

}  // namespace tbe
