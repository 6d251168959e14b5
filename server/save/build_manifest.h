// From every rank's report to a manifest.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "server/save/assignment.h"

namespace shardkeep::server {

struct Assembly {
  // If replicas differed, the ranks that have a copy still to write, and their new tasks.
  std::map<int, std::shared_ptr<const RankPlan>> more_work;
  // Set when there is no more work.
  std::shared_ptr<Manifest> manifest;
  std::vector<std::string> differing_keys;
};

// Small replicas that differ are all kept, one copy for each digest. Large ones are an error.
absl::StatusOr<Assembly> BuildManifest(const GlobalPlan& plan,
                                       std::span<const std::shared_ptr<const RankReport>> reports);

}  // namespace shardkeep::server
