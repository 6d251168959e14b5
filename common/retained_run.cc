#include "common/retained_run.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "absl/strings/numbers.h"

namespace shardkeep {

bool KeepsEverything(const Retention& policy) {
  return policy.keep_last == 0 && policy.keep_every_steps == 0 && policy.keep_best == 0 &&
         policy.keep_within == absl::ZeroDuration();
}

std::optional<double> RetainedRun::ScoreOf(const Candidate& checkpoint) const {
  double number = 0;
  if (checkpoint.score == nullptr || !absl::SimpleAtod(*checkpoint.score, &number) ||
      std::isnan(number)) {
    return std::nullopt;
  }
  return policy_.best_is_highest ? number : -number;
}

void RetainedRun::Put(const Candidate& checkpoint) {
  const uint64_t version = checkpoint.version;
  Erase(version);
  const Member& member = members_[version] = {std::string(checkpoint.name), checkpoint.commit_time,
                                              ScoreOf(checkpoint)};
  if (member.score) best_first_.emplace(*member.score, version);
  const int64_t every = policy_.keep_every_steps;
  const bool is_milestone = every > 0 && checkpoint.step && *checkpoint.step % every == 0;
  const bool awaits_score = policy_.keep_unscored && checkpoint.score == nullptr;
  if (checkpoint.is_held || is_milestone || awaits_score) return;
  oldest_first_.emplace(member.commit_time, version);
}

void RetainedRun::Erase(uint64_t version) {
  const auto found = members_.extract(version);
  if (found.empty()) return;
  const Member& member = found.mapped();
  if (member.score) best_first_.erase({*member.score, version});
  oldest_first_.erase({member.commit_time, version});
}

std::vector<std::string> RetainedRun::Expired(absl::Time now) const {
  const int last = std::max(1, policy_.keep_last);
  if (KeepsEverything(policy_) || std::ssize(members_) <= last) return {};
  // A misspelt label must not cost every checkpoint.
  if (policy_.keep_best > 0 && best_first_.empty()) return {};
  const uint64_t first_of_last = std::prev(members_.end(), last)->first;
  std::set<uint64_t> best;
  for (const auto& [score, version] : best_first_ | std::views::take(policy_.keep_best)) {
    best.insert(version);
  }
  const absl::Duration within = policy_.keep_within;
  std::set<uint64_t> expired;
  for (const auto& [commit_time, version] : oldest_first_) {
    if (within > absl::ZeroDuration() && now - commit_time < within) break;
    if (version < first_of_last && !best.contains(version)) expired.insert(version);
  }
  std::vector<std::string> names;
  names.reserve(expired.size());
  for (const uint64_t version : expired) names.push_back(members_.at(version).name);
  return names;
}

}  // namespace shardkeep
