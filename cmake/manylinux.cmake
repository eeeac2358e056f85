# A toolchain file for the wheel. tools/build_wheel.sh installs what it names.
get_filename_component(wheel_folder ${CMAKE_CURRENT_LIST_DIR}/../build/wheel ABSOLUTE)
set(tools ${wheel_folder}/toolchain)

# This compiler has the headers and libraries of glibc 2.28 as its system root.
set(CMAKE_CXX_COMPILER ${tools}/bin/x86_64-conda-linux-gnu-g++)
set(CMAKE_CUDA_COMPILER ${tools}/bin/nvcc)
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CMAKE_CUDA_FLAGS_INIT "--threads 0")  # the architectures of a file side by side
list(APPEND CMAKE_PREFIX_PATH ${tools})

# manylinux_2_28 promises only the libstdc++ of GCC 7. So we link against that one, and the linker
# takes what it lacks, such as std::filesystem, from the compiler's static library. Linking all of
# it statically would give each library an exception runtime of its own, apart from torch's.
set(CMAKE_CXX_STANDARD_LIBRARIES_INIT
  "${wheel_folder}/oldest-runtime/lib/libstdc++.so.6 -static-libstdc++ -pthread")
set(CMAKE_SHARED_LINKER_FLAGS_INIT "-Wl,--gc-sections,--as-needed,--no-undefined")
set(CMAKE_MODULE_LINKER_FLAGS_INIT "-Wl,--gc-sections,--as-needed")

# The stores compress nothing, but this RocksDB refers to four libraries that do. auditwheel copies
# the two that have no static form into the wheel.
set(rocksdb librocksdb.a libzstd.a libz.a liblz4.so libsnappy.so)
list(TRANSFORM rocksdb PREPEND ${tools}/lib/)
set(TBE_ROCKSDB_LIBRARY ${rocksdb} CACHE STRING "RocksDB, and what it refers to")
