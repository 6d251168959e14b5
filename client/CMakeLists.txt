add_library(shardkeep_client STATIC
  admin.cc checkpoint.cc client.cc connection.cc download.cc held_state.cc lent_packs.cc listing.cc
  pack_sender.cc planned_read.cc save.cc state.cc stream.cc upload.cc watch.cc)
add_library(shardkeep::client ALIAS shardkeep_client)
set_target_properties(shardkeep_client PROPERTIES EXPORT_NAME client)
target_include_directories(shardkeep_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(shardkeep_client
  PUBLIC shardkeep_common
  PRIVATE shardkeep_transport $<BUILD_INTERFACE:shardkeep_warnings>)
