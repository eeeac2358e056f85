# The C++ API: its headers, what they call in the libraries, and the files for find_package(tbe).
target_sources(tbe_kernels PRIVATE src/library.cpp)
if(TBE_TORCH)
  target_sources(tbe_ops PRIVATE src/ops/link_anchor.cpp)
endif()
set_property(SOURCE src/library.cpp src/ops/link_anchor.cpp
  APPEND PROPERTY INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/include)

set(package_folder torch_tbe)
install(DIRECTORY include/tbe DESTINATION ${package_folder}/include)
file(MAKE_DIRECTORY ${TBE_PACKAGE_DIR})
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/include ${TBE_PACKAGE_DIR}/include SYMBOLIC)

# A wheel has only its own folder, and is built against a torch that is gone afterwards.
set(config_folders ${package_folder}/lib/cmake/tbe)
set(built_against "")
if(NOT SKBUILD)
  list(APPEND config_folders lib/cmake/tbe)
  if(TBE_TORCH)
    set(built_against "\"${TBE_TORCH_ROOT}/lib\"")
  endif()
endif()

# They are written into the build tree's package, so that it can be found without being installed.
include(CMakePackageConfigHelpers)
foreach(folder IN LISTS config_folders)
  set(staged ${PROJECT_BINARY_DIR}/package/${folder})
  configure_package_config_file(cmake/tbeConfig.cmake.in ${staged}/tbeConfig.cmake
    INSTALL_DESTINATION ${folder} NO_SET_AND_CHECK_MACRO NO_CHECK_REQUIRED_COMPONENTS_MACRO)
  write_basic_package_version_file(${staged}/tbeConfigVersion.cmake COMPATIBILITY SameMinorVersion)
  configure_file(cmake/libtorch.cmake ${staged} COPYONLY)
  install(DIRECTORY ${staged}/ DESTINATION ${folder})
endforeach()
