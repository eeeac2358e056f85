# Adds the CUDA kernels to libtbe_kernels.
set(TBE_CUDA_DIR ${PROJECT_SOURCE_DIR}/cuda CACHE PATH "Only tools/planted_faults.py changes this")
file(GLOB TBE_CUDA_SOURCES CONFIGURE_DEPENDS ${TBE_CUDA_DIR}/*.cu)

if(TBE_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "No nvcc: building for the CPU only")
    return()
  endif()
elseif(NOT TBE_CUDA)
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(use_release_architectures ON)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.1)  # for kernel parameters of more than 4 KB
  message(FATAL_ERROR "nvcc is ${CMAKE_CUDA_COMPILER_VERSION}; use 12.1 or later, or TBE_CUDA=OFF")
endif()
if(use_release_architectures AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100-real 120)  # the last one with PTX
endif()

add_library(tbe_cuda OBJECT ${TBE_CUDA_SOURCES})
set_target_properties(tbe_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
target_include_directories(tbe_cuda PRIVATE src PUBLIC cuda)
# Division and square root to 2 ulp: the exact ones call subroutines, and the kernels would spill.
# Which products the compiler would fuse could differ from kernel to kernel, and so would the bits.
target_compile_options(tbe_cuda PRIVATE
  --expt-relaxed-constexpr -prec-div=false -prec-sqrt=false -fmad=false)

# The runtime is linked statically, so the library loads where there is no driver. The target
# is older than the choice of architectures, so it has none by default.
set_target_properties(tbe_kernels PROPERTIES
  CUDA_RUNTIME_LIBRARY Static CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
target_link_libraries(tbe_kernels PRIVATE tbe_cuda)
string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
set_property(SOURCE src/backends.cpp APPEND PROPERTY INCLUDE_DIRECTORIES
  ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set_property(SOURCE src/backends.cpp APPEND PROPERTY COMPILE_DEFINITIONS
  TBE_WITH_CUDA
  TBE_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}"
  TBE_CUDA_ARCHITECTURES="${architectures}")
