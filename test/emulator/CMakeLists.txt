# A SIMT emulator that runs the files in cuda/ on the host. See include/emulator/emulator.h.

find_package(Boost CONFIG REQUIRED COMPONENTS context)
find_package(Threads REQUIRED)

add_library(tbe_emulator STATIC
  src/block.cpp
  src/c_api.cpp
  src/cub_support.cpp
  src/device.cpp
  src/fiber.cpp
  src/intrinsics.cpp
  src/launch.cpp
  src/poison.cpp
  src/runtime_api.cpp
  src/shared_memory.cpp
  src/streams.cpp
  src/traffic_counter.cpp)
set_target_properties(tbe_emulator PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(tbe_emulator BEFORE PUBLIC include)
target_compile_features(tbe_emulator PUBLIC cxx_std_17)
target_compile_options(tbe_emulator
  # Kernels view shared memory as several types, and say `#pragma unroll`.
  PUBLIC -fno-strict-aliasing -Wno-unknown-pragmas
  # Whole test suites wait on the scheduler, in debug builds too.
  PRIVATE -O2)
target_link_libraries(tbe_emulator PRIVATE Boost::context Threads::Threads)
# Only ctypes calls into c_api.cpp, so the linker would leave it in the archive.
target_link_options(tbe_emulator INTERFACE LINKER:--undefined=tbe_emulator_set_seed)

if(NOT TBE_TESTS)
  return()
endif()
add_executable(tbe_emulator_test
  tests/counters_test.cpp
  tests/cub_test.cpp
  tests/launch_test.cpp
  tests/memory_test.cpp
  tests/streams_test.cpp
  tests/synchronization_test.cpp)
target_link_libraries(tbe_emulator_test PRIVATE tbe_emulator GTest::gmock GTest::gtest_main)
add_test(NAME tbe_emulator_test COMMAND tbe_emulator_test)
