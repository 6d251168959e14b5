add_library(shardkeep_diff STATIC diff.cc distance.cc)
target_link_libraries(shardkeep_diff PUBLIC shardkeep_formats PRIVATE shardkeep_warnings)
