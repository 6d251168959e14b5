// A data directory, opened: all of the server but its network and its background threads.
#pragma once

#include <memory>
#include <string>

#include "server/base/metrics.h"
#include "server/catalog/checkpoints.h"
#include "server/catalog/content_index.h"
#include "server/load/loads.h"
#include "server/save/saves.h"
#include "server/store/store_options.h"
#include "server/upkeep/collector.h"

namespace shardkeep::server {

// Every part is thread-safe, and needs only those before it.
struct Store {
  // The caller has the directory to itself. Recovers from whatever a crash left.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const StoreOptions& options);

  Store(const StoreOptions& options, std::unique_ptr<Metrics> metrics,
        std::unique_ptr<BlobStore> blobs, std::unique_ptr<Rows> rows);

  const Clock& clock;
  const absl::Time start_time;
  const std::unique_ptr<Metrics> metrics;
  const std::unique_ptr<BlobStore> blobs;
  const std::unique_ptr<Rows> rows;
  const Catalog catalog;
  Ledger ledger;
  Leases leases;
  ContentIndex contents;
  Followers followers;
  Checkpoints checkpoints;
  Inspector inspector;
  PlanCache plans;
  Attempts attempts;
  Saves saves;
  Loads loads;
  std::unique_ptr<Collector> collector;
};

}  // namespace shardkeep::server
