// Plans that the server has seen, so that a job's later saves send and reconcile nothing.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/local_plan.h"
#include "common/lru_cache.h"
#include "server/planner/reconcile.h"

namespace shardkeep::server {

// A valid local plan.
struct KnownPlan {
  LocalPlan plan;
  Digest fingerprint;
};

// A global plan, with its layout ready to store.
struct ReadyPlan : GlobalPlan {
  std::string encoded_layout;
  std::string layout_sha256;
};

// Thread-safe. Fingerprints can be forged, so each project sees only its own plans.
class PlanCache {
 public:
  explicit PlanCache(int64_t capacity_bytes);

  // Null if the plan is unknown, or was another rank's.
  std::shared_ptr<const KnownPlan> Find(std::string_view project, int rank, int world_size,
                                        std::string_view fingerprint);

  // Validates a plan and remembers it.
  absl::StatusOr<std::shared_ptr<const KnownPlan>> Add(std::string_view project, int rank,
                                                       int world_size, LocalPlan plan);

  absl::StatusOr<std::shared_ptr<const ReadyPlan>> Reconcile(
      std::string_view project, std::span<const std::shared_ptr<const KnownPlan>> plans);

 private:
  LruCache<std::string, std::vector<Entry>> entry_lists_;
  LruCache<std::string, KnownPlan> local_plans_;
  LruCache<std::string, ReadyPlan> global_plans_;
};

}  // namespace shardkeep::server
