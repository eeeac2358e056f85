# Adds the row cache and the stores to libtbe_kernels, and builds libtbe_rocksdb beside it.
target_sources(tbe_kernels PRIVATE
  src/cache/backing.cpp
  src/cache/census.cpp
  src/cache/direct_slots.cpp
  src/cache/memory_store.cpp
  src/cache/row_cache.cpp
  src/cache/row_cap.cpp
  src/cache/slot_map.cpp
  src/cache/slot_pool.cpp
  src/cache/usage_tracker.cpp
  src/store/files.cpp
  src/store/store.cpp)

if(TBE_ROCKSDB)
  # RocksDB's own CMake package would also ask for the headers of its compression libraries.
  find_path(TBE_ROCKSDB_INCLUDE_DIR rocksdb/db.h)
  find_library(TBE_ROCKSDB_LIBRARY rocksdb)
endif()
if(TBE_ROCKSDB AND TBE_ROCKSDB_INCLUDE_DIR AND TBE_ROCKSDB_LIBRARY)
  add_library(tbe_rocksdb MODULE
    src/store/directory.cpp
    src/store/rocksdb_buffered.cpp
    src/store/rocksdb_database.cpp
    src/store/rocksdb_garbage.cpp
    src/store/rocksdb_key_filter.cpp
    src/store/rocksdb_merger.cpp
    src/store/rocksdb_options.cpp
    src/store/rocksdb_store.cpp
    src/store/write_buffer.cpp)
  # The headers of RocksDB 10 need C++20; earlier ones do without.
  set_target_properties(tbe_rocksdb PROPERTIES
    CXX_STANDARD 20 CXX_STANDARD_REQUIRED OFF INSTALL_RPATH_USE_LINK_PATH ON)
  target_include_directories(tbe_rocksdb SYSTEM PRIVATE ${TBE_ROCKSDB_INCLUDE_DIR})
  target_link_libraries(tbe_rocksdb PRIVATE tbe_kernels ${TBE_ROCKSDB_LIBRARY} Threads::Threads)
  tbe_limit_exports(tbe_rocksdb)
  install(TARGETS tbe_rocksdb LIBRARY DESTINATION torch_tbe/lib)
elseif(TBE_ROCKSDB STREQUAL "AUTO")
  message(STATUS "No RocksDB: tables on SSD will not be available")
elseif(TBE_ROCKSDB)
  message(FATAL_ERROR "RocksDB was not found; install librocksdb-dev, or use TBE_ROCKSDB=OFF")
endif()
set_property(SOURCE src/store/store.cpp APPEND PROPERTY COMPILE_DEFINITIONS
  TBE_WITH_ROCKSDB=$<IF:$<TARGET_EXISTS:tbe_rocksdb>,true,false>)
