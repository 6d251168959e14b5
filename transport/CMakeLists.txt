# What both ends need to move bytes.
add_library(shardkeep_transport STATIC
  byte_buffer.cc channel.cc convert.cc credentials.cc direct_line.cc frame.cc heartbeat.cc
  piece_read.cc routing.cc same_host.cc socket.cc tether.cc tls.cc)
target_link_libraries(shardkeep_transport
  PUBLIC shardkeep_common shardkeep_proto gRPC::grpc++ absl::synchronization
  PRIVATE OpenSSL::SSL $<BUILD_INTERFACE:shardkeep_warnings>)
shardkeep_unite(shardkeep_transport)

shardkeep_test(transport_test SOURCES transport_test.cc LIBRARIES shardkeep_transport)
