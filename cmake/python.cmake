# torch_tbe._native, and the Python sources linked into the build tree's package.
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(pybind11 CONFIG REQUIRED)
set(bindings src/bindings/cache.cpp src/bindings/module.cpp src/bindings/serving.cpp
  src/bindings/store.cpp)

# pybind11 has no stable ABI, so the wheel holds a _native for each version of Python. Their file
# names differ, and each interpreter imports its own.
if(NOT TBE_PYTHONS)
  set(TBE_PYTHONS ${Python_EXECUTABLE})
endif()
add_custom_target(_native)
foreach(python IN LISTS TBE_PYTHONS)
  execute_process(
    COMMAND ${python} -c
      "import sysconfig as s; print(s.get_config_var('SOABI'), s.get_path('include'), sep=';')"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  list(POP_FRONT answer abi headers)
  set(module _native.${abi})
  add_library(${module} MODULE ${bindings})
  target_include_directories(${module} SYSTEM PRIVATE ${pybind11_INCLUDE_DIR} ${headers})
  target_link_libraries(${module} PRIVATE tbe_kernels)
  set_target_properties(${module} PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${TBE_PACKAGE_DIR} INSTALL_RPATH "$ORIGIN/lib")
  tbe_limit_exports(${module})
  install(TARGETS ${module} LIBRARY DESTINATION torch_tbe)
  add_dependencies(_native ${module})
endforeach()
if(TARGET tbe_rocksdb)
  add_dependencies(_native tbe_rocksdb)
endif()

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
