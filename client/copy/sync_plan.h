// Compares the two ends of a sync, and decides what the destination's run is to hold, in which
// order.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardkeep/admin.h"

namespace shardkeep::internal {

// A checkpoint of the source, and the destination's checkpoint of the name that it is to have.
struct Pairing {
  CheckpointInfo source;
  std::string name;
  std::optional<CheckpointInfo> there = {};
  // Only the destination has it. It stands for its own source, and takes part only in the order.
  bool is_own = false;

  bool is_copied() const { return there && there->content_id == source.content_id; }
};

struct SyncDestination {
  std::vector<CheckpointInfo> listed;
  Retention rules;
  bool may_overwrite = false;
  // By name, the contents that this sync has dealt with before.
  const std::map<std::string, uint64_t>& seen;
};

struct SyncPlan {
  // `wanted` is in the source's order, and has no `there` yet. Fails where a copy would cost the
  // destination a checkpoint of its own.
  static absl::StatusOr<SyncPlan> Make(std::vector<Pairing> wanted,
                                       const SyncDestination& destination);

  std::vector<Pairing> in_order;
  // Those that the destination's rules are taken to have deleted.
  std::vector<Pairing> expired;
};

}  // namespace shardkeep::internal
