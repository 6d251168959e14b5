# Only messages are generated. Both ends call methods by name, to keep payloads out of protobuf.
set(names types data planning admin cluster storage)
list(TRANSFORM names PREPEND shardkeep/v1/)
list(TRANSFORM names APPEND .proto OUTPUT_VARIABLE protos)
list(TRANSFORM names APPEND .pb.cc OUTPUT_VARIABLE sources)
list(TRANSFORM names APPEND .pb.h OUTPUT_VARIABLE headers)
add_custom_command(
  OUTPUT ${sources} ${headers}
  COMMAND protobuf::protoc --cpp_out=${CMAKE_CURRENT_BINARY_DIR} ${protos}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  DEPENDS ${protos})

add_library(shardkeep_proto STATIC ${sources})
target_compile_options(shardkeep_proto PRIVATE -w)
target_include_directories(shardkeep_proto SYSTEM PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
target_link_libraries(shardkeep_proto PUBLIC protobuf::libprotobuf)
