add_library(shardkeep_testing STATIC
  support/simulated_disk.cc support/simulated_env.cc support/states.cc support/test_server.cc)
target_link_libraries(shardkeep_testing
  PUBLIC shardkeep_serving shardkeep::client GTest::gmock
  PRIVATE shardkeep_warnings RocksDB::rocksdb-shared)
target_compile_options(shardkeep_testing PRIVATE -O1)

foreach(name coordination damage io_error latest many_ranks power_loss publishing round_trip
    shared_layout space)
  shardkeep_test(${name}_test SOURCES ${name}_test.cc LIBRARIES shardkeep_testing)
endforeach()

shardkeep_test(borrowed_memory_test SOURCES borrowed_memory_test.cc LIBRARIES shardkeep::client fmt::fmt)
target_compile_definitions(borrowed_memory_test PRIVATE SHARDKEEP_SERVER="$<TARGET_FILE:shardkeep-server>")
add_dependencies(borrowed_memory_test shardkeep-server)

add_library(shardkeep_fuzz_targets STATIC fuzz/targets.cc fuzz/fuzzer.cc)
target_link_libraries(shardkeep_fuzz_targets
  PRIVATE shardkeep_store shardkeep_formats shardkeep_warnings RocksDB::rocksdb-shared)
target_compile_options(shardkeep_fuzz_targets PRIVATE -O0)
shardkeep_test(fuzz_test SOURCES fuzz/fuzz_test.cc LIBRARIES shardkeep_fuzz_targets shardkeep_common)
if(SHARDKEEP_SANITIZE MATCHES fuzzer)
  add_executable(fuzzer fuzz/fuzzer.cc)
  target_link_libraries(fuzzer PRIVATE shardkeep_fuzz_targets shardkeep_warnings)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()

# Held to the project's warnings and linters. test_cpp_package.py builds it as a user would.
add_library(example_reshard OBJECT ../examples/cpp/reshard.cc)
target_link_libraries(example_reshard PRIVATE shardkeep::client shardkeep_warnings)

# Two types of one name in different headers would link, and be undefined behaviour. In one file
# they do not compile.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
  ../client/*.h ../common/*.h ../server/*.h ../transport/*.h)
list(FILTER headers EXCLUDE REGEX "^client/python/")
list(TRANSFORM headers REPLACE ".+" "#include \"\\0\"\n")
list(JOIN headers "" includes)
file(CONFIGURE OUTPUT all_headers.cc CONTENT "${includes}")
add_library(all_headers OBJECT ${CMAKE_CURRENT_BINARY_DIR}/all_headers.cc)
target_link_libraries(all_headers PRIVATE shardkeep_serving shardkeep_operations shardkeep_warnings)
