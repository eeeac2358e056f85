# libtbe_kernels: everything that needs no torch.
add_library(tbe_kernels SHARED
  src/backends.cpp
  src/core/batch.cpp
  src/core/faults.cpp
  src/core/rules.cpp
  src/cpu/backend.cpp
  src/cpu/backward.cpp
  src/cpu/bucketize.cpp
  src/cpu/features.cpp
  src/cpu/forward.cpp
  src/cpu/messages.cpp
  src/cpu/radix_sort.cpp
  src/cpu/repair.cpp
  src/cpu/rows.cpp
  src/cpu/served_rows.cpp
  src/cpu/table_gradient.cpp
  src/host/checked_batch.cpp
  src/host/pages.cpp
  src/serving/checksums.cpp
  src/serving/convert.cpp
  src/serving/file.cpp
  src/serving/layout.cpp
  src/serving/tables.cpp
  src/siblings.cpp)
set_property(SOURCE src/serving/tables.cpp APPEND PROPERTY INCLUDE_DIRECTORIES
  ${PROJECT_SOURCE_DIR}/include)
target_include_directories(tbe_kernels PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
set_property(SOURCE src/backends.cpp APPEND PROPERTY COMPILE_DEFINITIONS
  TBE_VERSION="${PROJECT_VERSION}"
  TBE_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
find_package(Threads REQUIRED)
target_link_libraries(tbe_kernels PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
tbe_limit_exports(tbe_kernels)
install(TARGETS tbe_kernels LIBRARY DESTINATION torch_tbe/lib)

# The widest rows whose update is unrolled. Instrumented, the wide ones take minutes to compile.
set(TBE_CPU_UNROLLED_DIM 128)
if(TBE_SANITIZE OR TBE_COVERAGE)
  set(TBE_CPU_UNROLLED_DIM 16)
endif()

# Compiles the CPU kernels into the object library tbe_cpu_<name>; further arguments are flags.
function(tbe_cpu_kernels name lanes)
  add_library(tbe_cpu_${name} OBJECT ${PROJECT_SOURCE_DIR}/src/cpu/kernels.cpp)
  target_include_directories(tbe_cpu_${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(tbe_cpu_${name} PRIVATE
    TBE_CPU_TARGET=${name} TBE_CPU_LANES=${lanes} TBE_CPU_UNROLLED_DIM=${TBE_CPU_UNROLLED_DIM})
  # The loops are vectorised by hand; -O3 would only unroll and copy them.
  target_compile_options(tbe_cpu_${name} PRIVATE $<$<CONFIG:Release>:-O2> -ffp-contract=fast -fno-math-errno ${ARGN})
  # Newer GCCs leave some sums of products unfused: in certain loops, and where they have moved the
  # product above a branch. The unrolled kernels would then round differently from the others.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
    target_compile_options(tbe_cpu_${name} PRIVATE --param=avoid-fma-max-bits=0 -fno-code-hoisting)
  endif()
endfunction()

set(TBE_CPU_ISAS baseline)
tbe_cpu_kernels(baseline 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(TBE_AVX2_FLAGS -mavx2 -mfma -mf16c -mbmi2)
  tbe_cpu_kernels(avx2 8 ${TBE_AVX2_FLAGS})
  tbe_cpu_kernels(avx512 16 ${TBE_AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  list(APPEND TBE_CPU_ISAS avx2 avx512)
endif()
foreach(isa IN LISTS TBE_CPU_ISAS)
  target_link_libraries(tbe_kernels PRIVATE tbe_cpu_${isa})
endforeach()
