# What the command, the gateway and the Python package build on the client.
add_library(shardkeep_operations STATIC
  addresses.cc as_json.cc cautions.cc collect.cc diff.cc distance.cc inspect.cc private_server.cc)
target_link_libraries(shardkeep_operations PUBLIC shardkeep_formats PRIVATE shardkeep_warnings)
shardkeep_unite(shardkeep_operations)
