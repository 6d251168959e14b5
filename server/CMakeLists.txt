# The store: everything but the network and the background threads.
add_library(shardkeep_store STATIC
  base/logging.cc base/threads.cc
  storage/blob_names.cc storage/descriptor.cc storage/file_system.cc storage/local_blob_store.cc
  storage/pack.cc storage/record.cc
  planner/layout.cc planner/manifest.cc planner/merge_entries.cc planner/plan_cache.cc
  planner/reconcile.cc
  catalog/apply.cc catalog/catalog.cc catalog/checkpoints.cc catalog/contents.cc catalog/leases.cc
  catalog/ledger.cc catalog/recovery.cc catalog/retention.cc catalog/rows.cc
  jobs/attempts.cc
  save/assemble.cc save/assignment.cc save/open_save.cc save/save_steps.cc save/saves.cc
  load/loads.cc load/pages.cc
  upkeep/collector.cc upkeep/compaction.cc upkeep/inspector.cc
  store.cc)
target_link_libraries(shardkeep_store
  PUBLIC shardkeep_proto
  PRIVATE shardkeep_warnings RocksDB::rocksdb-shared nlohmann_json::nlohmann_json)
