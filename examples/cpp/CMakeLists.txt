cmake_minimum_required(VERSION 3.24)
project(tbe_example LANGUAGES CXX)

find_package(tbe REQUIRED)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE tbe::tbe)

add_executable(serve serve.cpp)
target_link_libraries(serve PRIVATE tbe::serving)
