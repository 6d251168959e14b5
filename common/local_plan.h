// What one rank holds, without the bytes.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "common/digest.h"
#include "common/shard_list.h"
#include "shardkeep/entry.h"

namespace shardkeep {

// A value's length is no part of a plan, so that it can change without changing the plan: here its
// shape and its box have no dimensions.
struct LocalPlan {
  // Shared, because the ranks of a job usually differ only in their boxes.
  std::shared_ptr<const std::vector<Entry>> entries;
  ShardList shards;
};

// Everything that can be judged without the other ranks' plans.
absl::Status ValidatePlan(const LocalPlan& plan);

struct PlanDigests {
  Digest entries;
  // Covers the entries, the shards, the rank and the world size.
  Digest fingerprint;
};

PlanDigests DigestPlan(const LocalPlan& plan, int rank, int world_size);

}  // namespace shardkeep
