// Describing what a checkpoint holds.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardkeep/admin.h"

namespace shardkeep::internal {

struct InspectOptions {
  // Globs. Empty means all keys.
  std::vector<std::string> keys = {};
  // Has the server read the tensors.
  bool stats = false;
  CallOptions call = {};
};

struct InspectedEntry {
  // With its shards.
  StoredEntry stored;
  std::optional<TensorStats> stats = {};
};

struct Inspection {
  CheckpointInfo checkpoint;
  // In the order saved, with each rank's copy of what ranks hold separately.
  std::vector<InspectedEntry> entries;
};

// All of the result is about one version of the checkpoint.
absl::StatusOr<Inspection> Inspect(const Client& client, std::string_view name,
                                   const InspectOptions& options);

}  // namespace shardkeep::internal
