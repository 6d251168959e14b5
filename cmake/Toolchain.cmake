# Compiler and linker settings that every target shares.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_program(CCACHE ccache)
if(CCACHE)
  # With a base directory, checkouts in different places share one cache.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
endif()
find_program(MOLD mold)
if(MOLD)
  add_link_options(-fuse-ld=mold)
endif()
add_link_options(LINKER:--as-needed)

if(SHARDKEEP_SANITIZE)
  add_compile_options(-fsanitize=${SHARDKEEP_SANITIZE} -fno-sanitize-recover=all -O1 -g1
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${SHARDKEEP_SANITIZE})
endif()
if(SHARDKEEP_SANITIZE STREQUAL thread)
  # With this macro, protobuf's headers give a map other fields than its library was built with. The
  # standard library still has to know.
  add_compile_options(-U__SANITIZE_THREAD__ -D_GLIBCXX_TSAN=1)
endif()

# Link this privately for the project's warnings and its root-relative includes.
add_library(shardkeep_warnings INTERFACE)
target_include_directories(shardkeep_warnings INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_options(shardkeep_warnings INTERFACE
  -Wall -Wextra -Wno-missing-field-initializers
  $<$<BOOL:${SHARDKEEP_WERROR}>:-Werror>
  $<$<CXX_COMPILER_ID:Clang>:-Wthread-safety>
  # GCC 12 reports these inside std::string and absl::InlinedVector (GCC bugs 105329 and 80635).
  $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict -Wno-maybe-uninitialized>)

# Most of a file's time goes on the headers of Abseil, protobuf and gRPC, and on their templates. So
# each of these targets is compiled as one unit, and its files cannot reuse a private name.
function(shardkeep_unite)
  set_target_properties(${ARGN} PROPERTIES UNITY_BUILD ${SHARDKEEP_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endfunction()
