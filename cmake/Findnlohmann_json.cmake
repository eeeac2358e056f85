# Defines nlohmann_json::nlohmann_json. The library's own CMake package would do, but the copy that
# pip fetches for a build (see pyproject.toml) has only the headers.
find_path(nlohmann_json_INCLUDE_DIR nlohmann/json.hpp PATH_SUFFIXES nlohmann_json/include)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(nlohmann_json REQUIRED_VARS nlohmann_json_INCLUDE_DIR
  REASON_FAILURE_MESSAGE "Install nlohmann/json (Debian and Ubuntu: nlohmann-json3-dev).")

if(nlohmann_json_FOUND AND NOT TARGET nlohmann_json::nlohmann_json)
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE ${nlohmann_json_INCLUDE_DIR})
endif()
