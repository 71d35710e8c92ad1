cmake_minimum_required(VERSION 3.16)
project(wal C)
set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)

find_package(tidelog 0.1 REQUIRED)
add_executable(wal wal.c)
target_link_libraries(wal PRIVATE tidelog::tidelog)

add_executable(wal-static wal.c)
target_link_libraries(wal-static PRIVATE tidelog::static)
