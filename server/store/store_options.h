// How to open a store.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/status.h"
#include "common/clock.h"
#include "common/limits.h"
#include "server/bucket/bucket_options.h"
#include "server/storage/file_system.h"

namespace rocksdb {
class Env;
}

namespace shardkeep::server {

struct StoreOptions {
  enum class Rebuild {
    kNo,
    // Discard the catalog, and make it again from the snapshots and the log.
    kYes,
    // The same, going on past log records that are lost.
    kSalvage,
  };

  // It exists.
  std::string directory;
  // Asked before a local store is changed. Fails if the directory is no longer ours.
  std::function<absl::Status()> check_directory = absl::OkStatus;
  BucketOptions bucket;
  // How long a broken save or load has to come back before its data may be collected.
  absl::Duration lease = absl::Minutes(5);
  // For plans, manifests and the indexes of packs.
  int64_t cache_bytes = 1 * kGiB;
  uint64_t records_per_snapshot = 1000;
  Rebuild rebuild = Rebuild::kNo;

  // Tests replace these. They outlive the store.
  FileSystem* files = &PosixFileSystem();
  rocksdb::Env* catalog_files = nullptr;
  const Clock* clock = &Clock::Real();
};

}  // namespace shardkeep::server
