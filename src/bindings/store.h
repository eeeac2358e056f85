#pragma once

#include <pybind11/pybind11.h>

namespace tbe {

// The row cache and the stores. Memory is passed by address: the caller checks and keeps it.
void bind_store(pybind11::module_& module);

}  // namespace tbe
