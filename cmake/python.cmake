# torch_tbe._native, and the Python sources linked into the build tree's package.
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_native NO_EXTRAS src/bindings/cache.cpp src/bindings/module.cpp
  src/bindings/serving.cpp src/bindings/store.cpp)
target_link_libraries(_native PRIVATE tbe_kernels)
if(TARGET tbe_rocksdb)
  add_dependencies(_native tbe_rocksdb)
endif()
set_target_properties(_native PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${TBE_PACKAGE_DIR} INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _native LIBRARY DESTINATION torch_tbe)

file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/torch_tbe/*)
list(FILTER sources EXCLUDE REGEX "__pycache__")
file(MAKE_DIRECTORY ${TBE_PACKAGE_DIR})
file(GLOB linked ${TBE_PACKAGE_DIR}/*)
foreach(link IN LISTS linked)
  if(NOT EXISTS ${link})  # its source has been renamed or deleted
    file(REMOVE ${link})
  endif()
endforeach()
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME)
  file(CREATE_LINK ${source} ${TBE_PACKAGE_DIR}/${name} SYMBOLIC)
endforeach()
