// Brings the catalog up to date with the snapshots and the log, from wherever it stopped.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "server/catalog/rows.h"
#include "server/storage/blob_store.h"

namespace shardkeep::server {

enum class OnLogDamage {
  kRefuse,
  // What the lost records did is lost with them, and the catalog is marked as salvaged.
  kSkip,
};

// Writes nothing but rows, so it can be interrupted and run again. Fails rather than leave a
// catalog that knows less than the blobs show: collection would take the difference for garbage.
absl::Status Recover(BlobStore& blobs, Rows& rows, OnLogDamage on_damage);

// The numbers of the blobs in kLogFolder or kSnapshotFolder, in ascending order.
absl::StatusOr<std::vector<uint64_t>> ListNumbers(BlobStore& blobs, std::string_view folder);

}  // namespace shardkeep::server
