#include "backends.h"

#include <dlfcn.h>

#include <cstdlib>
#include <string_view>

#include "core/errors.h"
#include "cpu/backend.h"
#include "siblings.h"
#include "store/store.h"

#ifdef TBE_WITH_CUDA
#include <cuda_runtime_api.h>

#include "cuda_backend.h"
#include "cuda_driver.h"
#endif

namespace tbe {
namespace {

struct Choice {
  const char* name;
  const Backend* backend;
};

// The emulator is test equipment: a development build puts it beside this library.
const Backend& load_emulator() {
  void* library = open_sibling_library("libtbe_emulated.so");
  if (library == nullptr) {
    refuse("TBE_BACKEND=cuda-emulated needs a development build (make build): ", dlerror());
  }
  return *reinterpret_cast<const Backend* (*)()>(dlsym(library, "tbe_emulated_backend"))();
}

const Choice& choice_for_cpu_tensors() {
  static const Choice choice = []() -> Choice {
    const char* setting = std::getenv("TBE_BACKEND");
    const std::string_view name = setting == nullptr ? "" : setting;
    if (name == "cuda-emulated") return {"cuda-emulated", &load_emulator()};
    require(name.empty() || name == "cpu", "TBE_BACKEND is '", name,
            "'; allowed are cpu and cuda-emulated");
    return {"cpu", cpu::make_backend(*cpu::isa_in_use().kernels).release()};
  }();
  return choice;
}

}  // namespace

const Backend& backend_for_cpu_tensors() { return *choice_for_cpu_tensors().backend; }

const Backend& backend_for_cuda_tensors() {
#ifdef TBE_WITH_CUDA
  static const int driver_version = [] {
    int version = 0;
    cudaDriverGetVersion(&version);
    return version;
  }();
  require_driver(driver_version, CUDART_VERSION);
  return cuda::backend();
#else
  refuse("torch-tbe was built without CUDA; reinstall it with nvcc on the PATH");
#endif
}

RuntimeFactory& runtime_factory() {
  static RuntimeFactory factory = nullptr;
  return factory;
}

BuildInfo build_info() {
  BuildInfo info;
  info.version = TBE_VERSION;
  info.backend = choice_for_cpu_tensors().name;
  info.cpu_isa = cpu::isa_in_use().name;
  for (const cpu::Isa& isa : cpu::isas()) {
    info.cpu_isas_built.emplace_back(isa.name);
    if (isa.is_supported) info.cpu_isas_supported.emplace_back(isa.name);
  }
#ifdef TBE_WITH_CUDA
  info.cuda_version = TBE_CUDA_VERSION;
  info.cuda_architectures = TBE_CUDA_ARCHITECTURES;
  info.cuda_driver_needed = driver_floor(CUDART_VERSION).release;
#endif
  info.rocksdb = store::was_built_with_rocksdb();
  info.compiler = TBE_COMPILER;
  return info;
}

}  // namespace tbe
