cmake_minimum_required(VERSION 3.16)
project(counter CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)

find_package(tidelog 0.1 REQUIRED)
add_executable(counter counter.cpp)
target_link_libraries(counter PRIVATE tidelog::tidelog)
