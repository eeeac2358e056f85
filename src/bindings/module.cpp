// torch_tbe._native: what Python needs to know of the C++ side. Does not link torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "backends.h"
#include "bindings/cache.h"
#include "bindings/serving.h"
#include "bindings/store.h"
#include "core/rules.h"
#include "core/size_limits.h"
#include "host/pages.h"

namespace py = pybind11;

namespace tbe {
namespace {

py::dict to_dict(const RuleSpec& rule) {
  py::list states;
  for (const StateSpec& state : rule.states) {
    states.append(
        py::make_tuple(state.name, state.torch_name, state.per == Per::kRow, state.is_accumulator));
  }
  py::list parameters;
  for (const ParameterSpec& spec : rule.parameters) {
    parameters.append(py::make_tuple(spec.name, spec.default_value, spec.limit,
                                     spec.if_unused == IfUnused::kRefuse));
  }
  py::list decay_modes;
  for (const DecayMode mode :
       {DecayMode::kNone, DecayMode::kL2, DecayMode::kDecouple, DecayMode::kDecoupleGlobal}) {
    if (rule.takes(mode)) decay_modes.append(static_cast<int>(mode));
  }
  return py::dict(py::arg("name") = rule.name, py::arg("states") = states,
                  py::arg("parameters") = parameters, py::arg("decay_modes") = decay_modes,
                  py::arg("decay_in_formula") = rule.decay.in_formula);
}

py::dict to_dict(const BuildInfo& info) {
  const auto or_none = [](const std::string& text) {
    return text.empty() ? py::object(py::none()) : py::str(text);
  };
  return py::dict(py::arg("version") = info.version, py::arg("backend") = info.backend,
                  py::arg("cpu_isa") = info.cpu_isa,
                  py::arg("cpu_isas_built") = info.cpu_isas_built,
                  py::arg("cpu_isas_supported") = info.cpu_isas_supported,
                  py::arg("cuda") = or_none(info.cuda_version),
                  py::arg("cuda_architectures") = or_none(info.cuda_architectures),
                  py::arg("cuda_driver_needed") = or_none(info.cuda_driver_needed),
                  py::arg("rocksdb") = info.rocksdb, py::arg("compiler") = info.compiler);
}

}  // namespace
}  // namespace tbe

PYBIND11_MODULE(_native, module) {
  tbe::bind_store(module);
  tbe::bind_cache(module);
  tbe::bind_serving(module);
  module.attr("MAX_IDS") = tbe::kMaxIds;
  module.attr("MAX_DIM") = tbe::kMaxDim;
  module.attr("MAX_ROWS") = tbe::kMaxRows;
  module.attr("MINUS_ONE_KEY") = tbe::kMinusOneKey;
  module.attr("MAX_TABLES") = tbe::kMaxTables;
  module.def("rules", [] {
    py::list rules;
    for (const tbe::RuleSpec& rule : tbe::rule_specs()) rules.append(tbe::to_dict(rule));
    return rules;
  });
  module.def("build_info", [] { return tbe::to_dict(tbe::build_info()); });
  module.def("trim_heap", &tbe::host::trim_heap);
  module.def("prefer_huge_pages", [](uintptr_t address, size_t bytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    tbe::host::prefer_huge_pages(reinterpret_cast<void*>(address), bytes);
  });
}
