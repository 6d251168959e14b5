#include "server/planner/plan_cache.h"

#include "common/status.h"

namespace shardkeep::server {
namespace {

std::string LocalKey(std::string_view project, int rank, int world_size,
                     std::string_view fingerprint) {
  return fmt::format("{}/{}/{}/{}", project, rank, world_size, fingerprint);
}

int64_t MemoryBytes(const std::vector<Entry>& entries) {
  size_t bytes = 0;
  for (const Entry& entry : entries)
    bytes += sizeof entry + entry.key.size() + entry.nesting.size();
  return static_cast<int64_t>(bytes);
}

}  // namespace

PlanCache::PlanCache(int64_t capacity_bytes)
    : entry_lists_(capacity_bytes / 8),
      local_plans_(capacity_bytes / 2),
      global_plans_(capacity_bytes * 3 / 8) {}

std::shared_ptr<const KnownPlan> PlanCache::Find(std::string_view project, int rank, int world_size,
                                                 std::string_view fingerprint) {
  return local_plans_.Find(LocalKey(project, rank, world_size, fingerprint));
}

absl::StatusOr<std::shared_ptr<const KnownPlan>> PlanCache::Add(std::string_view project, int rank,
                                                                int world_size, LocalPlan plan) {
  RETURN_IF_ERROR(ValidatePlan(plan));
  const PlanDigests digests = DigestPlan(plan, rank, world_size);
  const int64_t entries_bytes = MemoryBytes(*plan.entries);
  const std::shared_ptr<const std::vector<Entry>> shared = entry_lists_.Insert(
      fmt::format("{}/{}", project, digests.entries.encoded()), plan.entries, entries_bytes);

  // A list is charged to the plan that brought it, which keeps it alive after its own eviction. It
  // is compared in full, because the shards were validated against ours.
  plan.shards.Shrink();
  int64_t bytes = plan.shards.MemoryBytes();
  if (shared != plan.entries && *shared == *plan.entries) {
    plan.entries = shared;
  } else {
    bytes += entries_bytes;
  }
  return local_plans_.Insert(LocalKey(project, rank, world_size, digests.fingerprint.encoded()),
                             std::make_shared<KnownPlan>(std::move(plan), digests.fingerprint),
                             bytes);
}

absl::StatusOr<std::shared_ptr<const ReadyPlan>> PlanCache::Reconcile(
    std::string_view project, std::span<const std::shared_ptr<const KnownPlan>> plans) {
  std::string identity = fmt::format("{}/", project);
  std::vector<const LocalPlan*> locals;
  for (const std::shared_ptr<const KnownPlan>& known : plans) {
    identity += known->fingerprint.encoded();
    locals.push_back(&known->plan);
  }
  const std::string key = Sha256(identity);
  if (std::shared_ptr<const ReadyPlan> cached = global_plans_.Find(key)) return cached;

  auto ready = std::make_shared<ReadyPlan>();
  ASSIGN_OR_RETURN(static_cast<GlobalPlan&>(*ready), server::Reconcile(locals));
  ready->encoded_layout = ready->layout->Encode();
  ready->layout_sha256 = Sha256(ready->encoded_layout);
  int64_t bytes = ready->layout->MemoryBytes() + std::ssize(ready->encoded_layout);
  for (const RankPlan& rank : ready->ranks) {
    bytes += static_cast<int64_t>((rank.write.size() + rank.compare.size()) * sizeof(ShardRef));
  }
  return global_plans_.Insert(key, std::move(ready), bytes);
}

}  // namespace shardkeep::server
