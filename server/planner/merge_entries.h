// The first half of reconciliation: the ranks' keys as one list.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "common/local_plan.h"
#include "server/format/layout.h"

namespace shardkeep::server {

struct MergedEntries {
  // In order of first appearance, by rank. They have no shards yet.
  std::vector<LayoutEntry> entries;
  // For each rank, the merged index of each of its entries.
  std::vector<std::shared_ptr<const std::vector<uint32_t>>> ids;
  // As in a Layout.
  std::vector<uint32_t> rank_key_sets;
  // The first entry under each key. It borrows the keys from the plans.
  absl::flat_hash_map<std::string_view, uint32_t> by_key;
};

// Fails if ranks describe one key differently, unless Entry::may_differ lets them.
absl::StatusOr<MergedEntries> MergeEntries(std::span<const LocalPlan* const> plans);

}  // namespace shardkeep::server
