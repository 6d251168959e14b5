// Turns the ranks' local plans into one global plan.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/local_plan.h"
#include "server/format/layout.h"

namespace shardkeep::server {

// One shard under its two numbers: in a rank's local plan, and in the layout.
struct ShardRef {
  uint32_t local = 0;
  uint32_t shard = 0;
};

// What one rank does. Both lists ascend by local number.
struct RankPlan {
  std::vector<ShardRef> write;
  // The shards that other ranks hold too, whoever writes them.
  std::vector<ShardRef> compare;
  // The size of the tensors' shards in `write`.
  int64_t tensor_bytes = 0;
};

struct GlobalPlan {
  std::shared_ptr<const Layout> layout;
  std::vector<RankPlan> ranks;
};

// `plans` holds each rank's valid plan. The result depends on nothing else.
//
// Identical boxes are replicas, and one holder writes them: the least loaded for a tensor, and the
// lowest rank for a value, whose size is not known yet. Disagreements, gaps and overlaps are errors
// that name the key, the ranks and the region. Takes O(n log n) in shards, and reads each distinct
// list of entries once, so ranks should share equal lists.
absl::StatusOr<GlobalPlan> Reconcile(std::span<const LocalPlan* const> plans);

}  // namespace shardkeep::server
