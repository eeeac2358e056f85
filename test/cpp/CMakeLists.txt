find_package(Threads REQUIRED)

function(tbe_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE tbe_kernels GTest::gmock GTest::gtest_main Threads::Threads)
  # Reference loops need no more, and GoogleTest's macros are slow to optimise.
  target_compile_options(${name} PRIVATE -O1)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

# The library does not export the sort.
add_library(tbe_radix_sort OBJECT ${PROJECT_SOURCE_DIR}/src/cpu/radix_sort.cpp)
target_include_directories(tbe_radix_sort PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(tbe_radix_sort PRIVATE -fno-inline)  # see the last test of weak symbols

tbe_test(tbe_core_test
  block_pool_test.cpp
  cuda_driver_test.cpp
  dtype_test.cpp
  faults_test.cpp
  global_decay_test.cpp
  radix_sort_test.cpp
  rounding_test.cpp
  segments_test.cpp)
target_link_libraries(tbe_core_test PRIVATE tbe_radix_sort)

tbe_test(tbe_store_test id_index_test.cpp row_cache_test.cpp)
if(TARGET tbe_rocksdb)
  add_dependencies(tbe_store_test tbe_rocksdb)
  tbe_test(tbe_rocksdb_test rocksdb_store_test.cpp)
  add_dependencies(tbe_rocksdb_test tbe_rocksdb)
endif()

# The portable code at AVX-512's width, which any processor can run.
tbe_cpu_kernels(wide 16 -Wno-psabi)
tbe_test(tbe_kernel_test kernel_test.cpp matrix.cpp problem.cpp)
target_link_libraries(tbe_kernel_test PRIVATE tbe_cpu_wide)
if(TARGET tbe_emulated)
  target_compile_definitions(tbe_kernel_test PRIVATE TBE_WITH_EMULATOR)
  target_link_libraries(tbe_kernel_test PRIVATE tbe_emulated)
endif()

function(tbe_weak_symbols_test name objects namespace)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND}
    -DNM=${CMAKE_NM} -DOBJECT=$<TARGET_OBJECTS:${objects}> -DNAMESPACE=${namespace}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/check_weak_symbols.cmake)
endfunction()

foreach(isa IN LISTS TBE_CPU_ISAS)
  if(NOT isa STREQUAL "baseline")
    tbe_weak_symbols_test(tbe_weak_symbols_${isa} tbe_cpu_${isa} tbe::cpu::${isa})
  endif()
endforeach()
tbe_weak_symbols_test(tbe_weak_symbols_are_found tbe_radix_sort tbe::cpu::RadixSort)
set_tests_properties(tbe_weak_symbols_are_found PROPERTIES PASS_REGULAR_EXPRESSION "could merge")

if(TBE_TORCH)
  include(${PROJECT_SOURCE_DIR}/cmake/libtorch.cmake)
  tbe_import_libtorch(${TBE_TORCH_ROOT})
  tbe_test(tbe_torch_test torch_test.cpp)
  target_include_directories(tbe_torch_test PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(tbe_torch_test PRIVATE tbe_ops tbe::libtorch)
  target_compile_options(tbe_torch_test PRIVATE -O0)
endif()
