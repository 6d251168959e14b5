# cmake -B build -DCMAKE_PREFIX_PATH=WHERE_SHARDKEEP_IS_INSTALLED && cmake --build build
cmake_minimum_required(VERSION 3.25)
project(reshard LANGUAGES C CXX)

find_package(shardkeep 0.1 CONFIG REQUIRED)
add_executable(reshard reshard.cc)
target_link_libraries(reshard PRIVATE shardkeep::client)
