# libtbe_emulated: the files in cuda/, unchanged, compiled by the host compiler.
set_source_files_properties(${TBE_CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
add_library(tbe_emulated SHARED emulated_backend.cpp ${TBE_CUDA_SOURCES})
target_include_directories(tbe_emulated PRIVATE ${PROJECT_SOURCE_DIR}/cuda)
target_link_libraries(tbe_emulated PUBLIC tbe_emulator tbe_kernels)
# Scheduling the fibers takes the time, so more optimisation would only slow the build.
target_compile_options(tbe_emulated PRIVATE -O1)
if(TBE_SANITIZE)
  # With forced inlining, the instrumented update takes many minutes to compile.
  target_compile_definitions(tbe_emulated PRIVATE always_inline=)
endif()
if(TBE_COVERAGE)
  target_compile_options(tbe_emulated PRIVATE -O0 --coverage)
  target_link_options(tbe_emulated PRIVATE --coverage)
endif()
