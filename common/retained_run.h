// Which checkpoints a retention policy lets go. The server deletes them, and the page foretells it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "shardkeep/retention.h"

namespace shardkeep {

bool KeepsEverything(const Retention& policy);

// One run's checkpoints, sorted in the ways that its policy asks about. So the time to find what
// has expired depends on the policy's counts, and not on how many checkpoints the run keeps.
class RetainedRun {
 public:
  // What the rules look at in a checkpoint.
  struct Candidate {
    uint64_t version = 0;
    std::string_view name;
    absl::Time commit_time;
    std::optional<int64_t> step = {};
    // Its label of the name `best_label`, if it has one.
    const std::string* score = nullptr;
    // Pinned or tagged.
    bool is_held = false;
  };

  explicit RetainedRun(Retention policy) : policy_(std::move(policy)) {}

  const Retention& policy() const { return policy_; }
  size_t size() const { return members_.size(); }

  // In place of any of the same version.
  void Put(const Candidate& checkpoint);
  void Erase(uint64_t version);

  // The names, in commit order.
  std::vector<std::string> Expired(absl::Time now) const;

 private:
  struct Member {
    std::string name;
    absl::Time commit_time;
    std::optional<double> score;  // Higher is better.
  };

  std::optional<double> ScoreOf(const Candidate& checkpoint) const;

  Retention policy_;
  std::map<uint64_t, Member> members_;  // By version.
  // The versions that have a score. Of equals, the newer is better.
  std::set<std::pair<double, uint64_t>, std::greater<>> best_first_;
  // The commit times and versions of those that are kept, if at all, only by how they compare.
  std::set<std::pair<absl::Time, uint64_t>> oldest_first_;
};

}  // namespace shardkeep
