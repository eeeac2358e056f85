# libtbe: registers torch.ops.tbe. It uses only LibTorch's stable ABI, so Torch's own CMake
# package, which brings in much else, is not needed.
if(TBE_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
endif()
if(NOT TBE_TORCH_ROOT)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE TBE_TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()

add_library(tbe_ops SHARED
  src/ops/cache_ops.cpp
  src/ops/call.cpp
  src/ops/grouping.cpp
  src/ops/id_ops.cpp
  src/ops/input_dist_ops.cpp
  src/ops/ops.cpp
  src/ops/options.cpp
  src/ops/output_dist_ops.cpp
  src/ops/routes.cpp
  src/ops/row_ops.cpp
  src/ops/runtime.cpp
  src/ops/serving_ops.cpp
  src/ops/table_layout.cpp
  src/ops/tensors.cpp)
set_target_properties(tbe_ops PROPERTIES OUTPUT_NAME tbe)
target_include_directories(tbe_ops SYSTEM PRIVATE ${TBE_TORCH_ROOT}/include)
target_compile_definitions(tbe_ops PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
target_link_libraries(tbe_ops PRIVATE
  tbe_kernels ${TBE_TORCH_ROOT}/lib/libtorch_cpu.so ${CMAKE_DL_LIBS})
tbe_limit_exports(tbe_ops)
install(TARGETS tbe_ops LIBRARY DESTINATION torch_tbe/lib)
