add_executable(bench-raw raw.cc)
target_link_libraries(bench-raw PRIVATE shardkeep_transport shardkeep_warnings)

add_executable(bench-parts parts.cc)
target_link_libraries(bench-parts
  PRIVATE shardkeep_store shardkeep::client shardkeep_warnings)
