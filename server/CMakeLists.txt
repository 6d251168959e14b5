# The store: everything but the network and the background threads.
add_library(shardkeep_store STATIC
  access/access.cc access/tokens.cc
  base/logging.cc base/setting_lines.cc base/threads.cc
  storage/blob_names.cc storage/checked_pieces.cc storage/data_directory.cc storage/descriptor.cc
  storage/file_system.cc storage/host_claim.cc storage/local_blob_store.cc storage/pack.cc
  storage/read_history.cc storage/record.cc
  bucket/aws_profile.cc bucket/block_cache.cc bucket/bucket.cc bucket/bucket_address.cc
  bucket/bucket_blob_store.cc bucket/cached_objects.cc bucket/credential_services.cc
  bucket/credentials.cc bucket/http.cc bucket/signing.cc
  format/layout.cc format/manifest.cc format/piece_list.cc
  planner/merge_entries.cc planner/plan_cache.cc planner/reconcile.cc
  catalog/apply.cc catalog/catalog.cc catalog/checkpoints.cc catalog/content_index.cc
  catalog/followers.cc catalog/inspector.cc catalog/leases.cc catalog/ledger.cc catalog/pack_indexes.cc
  catalog/patient_env.cc catalog/piece_finder.cc catalog/recovery.cc catalog/retained_runs.cc
  catalog/retention.cc catalog/rows.cc catalog/snapshots.cc
  jobs/attempts.cc
  save/assignment.cc save/build_manifest.cc save/open_save.cc save/participant.cc
  save/piece_rebuilder.cc save/save_steps.cc save/saves.cc save/store_layout.cc
  load/attendance.cc load/loads.cc load/pages.cc load/piece_source.cc load/reply_payload.cc
  load/shared_deltas.cc
  upkeep/collector.cc upkeep/compaction.cc upkeep/fragments.cc upkeep/tensor_stats.cc
  store/store.cc store/verify.cc)
target_link_libraries(shardkeep_store
  PUBLIC shardkeep_transport
  PRIVATE shardkeep_warnings RocksDB::rocksdb-shared nlohmann_json::nlohmann_json OpenSSL::Crypto
          CURL::libcurl pugixml::pugixml PkgConfig::deflate)

add_library(shardkeep_serving STATIC
  cluster/catalog_link.cc cluster/roster.cc
  rpc/acceptor.cc rpc/call.cc rpc/catalog_calls.cc rpc/cluster_calls.cc rpc/direct_call.cc
  rpc/follow_handler.cc rpc/lane.cc rpc/listener.cc rpc/load_handler.cc rpc/lobby.cc rpc/methods.cc
  rpc/read_handler.cc rpc/save_handler.cc rpc/serving.cc rpc/simple_calls.cc rpc/upkeep_calls.cc
  rpc/write_handler.cc
  store/background.cc exporter.cc server.cc)
target_compile_definitions(shardkeep_serving PUBLIC SHARDKEEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(shardkeep_serving
  PUBLIC shardkeep_store
  PRIVATE shardkeep_warnings gRPC::grpc++_reflection prometheus-cpp::pull)

add_executable(shardkeep-server backup.cc check.cc command_line.cc main.cc shutdown.cc)
# Not -O0: the linker keeps one copy of each template, and the whole server would get this file's.
set_source_files_properties(command_line.cc PROPERTIES COMPILE_OPTIONS -O1)
target_link_libraries(shardkeep-server PRIVATE shardkeep_serving shardkeep_warnings CLI11::CLI11)
if(NOT SHARDKEEP_SANITIZE)
  # The C library's allocator gives gRPC's buffers back to the kernel, which halves the throughput.
  target_link_libraries(shardkeep-server PRIVATE PkgConfig::jemalloc)
endif()
shardkeep_unite(shardkeep_store shardkeep_serving shardkeep-server)
if(NOT SKBUILD)
  install(TARGETS shardkeep-server)
endif()

shardkeep_test(server_test
  SOURCES catalog/ledger_test.cc catalog/retention_test.cc
          catalog/snapshots_test.cc format/piece_list_test.cc
          planner/reconcile_test.cc rpc/lane_test.cc
          storage/file_system_test.cc storage/read_history_test.cc upkeep/fragments_test.cc
  LIBRARIES shardkeep_testing)
shardkeep_test(blob_store_test
  SOURCES bucket/block_cache_test.cc storage/blob_store_test.cc LIBRARIES shardkeep_testing)
