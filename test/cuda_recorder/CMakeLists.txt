# The real launch code, as nvcc compiles it, against a stand-in for the CUDA runtime.
find_package(CUDAToolkit QUIET)
if(NOT CUDAToolkit_FOUND)
  return()
endif()

# Apart from the executable, so that a build without the CUDA kernels can still lint them.
add_library(tbe_cuda_recorder OBJECT EXCLUDE_FROM_ALL recorder.cpp step_test.cpp)
target_include_directories(tbe_cuda_recorder SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_include_directories(tbe_cuda_recorder PRIVATE ${PROJECT_SOURCE_DIR}/cuda)
target_link_libraries(tbe_cuda_recorder PUBLIC tbe_kernels GTest::gmock GTest::gtest_main)

if(TARGET tbe_cuda)
  add_executable(tbe_cuda_step_test $<TARGET_OBJECTS:tbe_cuda>)
  set_target_properties(tbe_cuda_step_test PROPERTIES LINKER_LANGUAGE CXX CUDA_RUNTIME_LIBRARY None)
  target_link_libraries(tbe_cuda_step_test PRIVATE tbe_cuda_recorder)
  add_test(NAME tbe_cuda_step_test COMMAND tbe_cuda_step_test)
endif()
