add_executable(bench-raw raw.cc)
target_link_libraries(bench-raw PRIVATE shardkeep_transport shardkeep_warnings)

add_executable(bench-parts parts.cc)
target_link_libraries(bench-parts
  PRIVATE shardkeep_store shardkeep::client shardkeep_warnings)

add_executable(bench-sockets sockets.cc)
target_link_libraries(bench-sockets PRIVATE shardkeep_common shardkeep_warnings)

add_executable(bench-job job.cc)
target_link_libraries(bench-job PRIVATE shardkeep::client shardkeep_transport shardkeep_warnings)

add_executable(bench-followers followers.cc)
target_link_libraries(bench-followers PRIVATE shardkeep::client shardkeep_common shardkeep_warnings)
