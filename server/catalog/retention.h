// Which checkpoints a retention policy lets go.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "shardkeep/v1/types.pb.h"

namespace shardkeep::server {

absl::Status ValidateRetention(const v1::Retention& policy);
bool KeepsEverything(const v1::Retention& policy);

// One run's checkpoints, sorted in the ways that its policy asks about. So the time to find what
// has expired depends on the policy's counts, and not on how many checkpoints the run keeps.
class RetainedRun {
 public:
  explicit RetainedRun(v1::Retention policy) : policy_(std::move(policy)) {}

  const v1::Retention& policy() const { return policy_; }
  size_t size() const { return members_.size(); }

  // In place of any of the same version.
  void Put(const v1::Checkpoint& checkpoint);
  void Erase(uint64_t version);

  // The names, in commit order.
  std::vector<std::string> Expired(absl::Time now) const;

 private:
  struct Member {
    std::string name;
    int64_t commit_time_us;
    std::optional<double> score;  // Higher is better.
  };

  std::optional<double> ScoreOf(const v1::Checkpoint& checkpoint) const;

  v1::Retention policy_;
  std::map<uint64_t, Member> members_;  // By version.
  // The versions that have a score. Of equals, the newer is better.
  std::set<std::pair<double, uint64_t>, std::greater<>> best_first_;
  // The commit times and versions of those that are kept, if at all, only by how they compare.
  std::set<std::pair<int64_t, uint64_t>> oldest_first_;
};

}  // namespace shardkeep::server
