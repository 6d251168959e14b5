add_library(shardkeep_client STATIC
  admin.cc client.cc follow.cc state.cc
  copy/copy.cc copy/relay.cc copy/sync.cc copy/sync_plan.cc
  load/batch_queue.cc load/checkpoint.cc load/download.cc load/for_each.cc load/lent_packs.cc
  load/listing.cc load/planned_read.cc load/read_plan.cc load/read_turn.cc
  rpc/call_monitor.cc rpc/connection.cc rpc/direct_lines.cc rpc/direct_stream.cc rpc/features.cc
  rpc/identity.cc rpc/kept_copies.cc rpc/piece_stream.cc rpc/retrier.cc rpc/stream.cc
  save/held_state.cc save/pack_sender.cc save/save.cc save/upload.cc)
add_library(shardkeep::client ALIAS shardkeep_client)
set_target_properties(shardkeep_client PROPERTIES EXPORT_NAME client)
target_include_directories(shardkeep_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(shardkeep_client
  PUBLIC shardkeep_common
  PRIVATE shardkeep_transport $<BUILD_INTERFACE:shardkeep_warnings>)
shardkeep_unite(shardkeep_client)

shardkeep_test(client_test SOURCES rpc/retrier_test.cc LIBRARIES shardkeep_client shardkeep_transport)
