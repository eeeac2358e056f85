# The machine's limits, for compare.py. It uses the OpenMP runtime that torch has loaded.
find_package(OpenMP REQUIRED COMPONENTS CXX)
add_library(tbe_memory_limits SHARED memory_limits.cpp)
target_include_directories(tbe_memory_limits PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(tbe_memory_limits PRIVATE -march=native)
target_link_libraries(tbe_memory_limits PRIVATE OpenMP::OpenMP_CXX)

find_package(benchmark REQUIRED)
add_executable(tbe_kernel_benchmark kernel_benchmark.cpp
  ${PROJECT_SOURCE_DIR}/src/cpu/radix_sort.cpp
  ${PROJECT_SOURCE_DIR}/src/host/pages.cpp)
target_link_libraries(tbe_kernel_benchmark PRIVATE tbe_kernels benchmark::benchmark_main)
set_target_properties(tbe_kernel_benchmark PROPERTIES BUILD_RPATH ${TBE_PACKAGE_DIR}/lib)
