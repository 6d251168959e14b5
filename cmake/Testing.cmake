if(SHARDKEEP_TESTS)
  shardkeep_find(GTest libgmock-dev CONFIG)
  enable_testing()
endif()

# Builds a GoogleTest program and registers it with CTest. Does nothing unless tests are on.
function(shardkeep_test name)
  if(NOT SHARDKEEP_TESTS)
    return()
  endif()
  cmake_parse_arguments(arg "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} shardkeep_warnings GTest::gmock_main)
  # Test code compiles three times as fast this way, and the code under test stays optimised.
  target_compile_options(${name} PRIVATE -O0 -Wno-dangling-else)
  add_test(NAME ${name} COMMAND ${name})
endfunction()
