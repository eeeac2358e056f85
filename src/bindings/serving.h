#pragma once

#include <pybind11/pybind11.h>

namespace tbe {

// Writing and checking served tables. Memory is passed by address: the caller checks and keeps it.
void bind_serving(pybind11::module_& module);

}  // namespace tbe
