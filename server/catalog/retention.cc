#include "server/catalog/retention.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "absl/strings/numbers.h"
#include "common/limits.h"
#include "common/status.h"

namespace shardkeep::server {

absl::Status ValidateRetention(const v1::Retention& policy) {
  if ((policy.keep_best() > 0) == policy.best_label().empty()) {
    return InvalidArgument("keeping the best needs both how many and the label to rank them by");
  }
  if (policy.keep_unscored() && policy.keep_best() == 0) {
    return InvalidArgument("keeping the unscored needs a rule that keeps the best");
  }
  if (policy.keep_every_steps() > static_cast<uint64_t>(INT64_MAX)) {
    return InvalidArgument("a step has at most 63 bits");
  }
  return CheckLimit("bytes in a label", policy.best_label().size(), kMaxLabelBytes);
}

bool KeepsEverything(const v1::Retention& policy) {
  return policy.keep_last() == 0 && policy.keep_every_steps() == 0 && policy.keep_best() == 0 &&
         policy.keep_within_seconds() == 0;
}

std::optional<double> RetainedRun::ScoreOf(const v1::Checkpoint& checkpoint) const {
  const auto label = checkpoint.labels().find(policy_.best_label());
  double number = 0;
  if (label == checkpoint.labels().end() || !absl::SimpleAtod(label->second, &number) ||
      std::isnan(number)) {
    return std::nullopt;
  }
  return policy_.best_is_highest() ? number : -number;
}

void RetainedRun::Put(const v1::Checkpoint& checkpoint) {
  const uint64_t version = checkpoint.version();
  Erase(version);
  const Member& member =
      members_[version] = {checkpoint.name(), checkpoint.commit_time_us(), ScoreOf(checkpoint)};
  if (member.score) best_first_.emplace(*member.score, version);
  const auto every = static_cast<int64_t>(policy_.keep_every_steps());
  const bool is_milestone = every > 0 && checkpoint.has_step() && checkpoint.step() % every == 0;
  const bool awaits_score =
      policy_.keep_unscored() && !checkpoint.labels().contains(policy_.best_label());
  if (checkpoint.pinned() || !checkpoint.tags().empty() || is_milestone || awaits_score) return;
  oldest_first_.emplace(member.commit_time_us, version);
}

void RetainedRun::Erase(uint64_t version) {
  const auto found = members_.extract(version);
  if (found.empty()) return;
  const Member& member = found.mapped();
  if (member.score) best_first_.erase({*member.score, version});
  oldest_first_.erase({member.commit_time_us, version});
}

std::vector<std::string> RetainedRun::Expired(absl::Time now) const {
  const size_t last = std::max(1U, policy_.keep_last());
  if (KeepsEverything(policy_) || members_.size() <= last) return {};
  // A misspelt label must not cost every checkpoint.
  if (policy_.keep_best() > 0 && best_first_.empty()) return {};
  const uint64_t first_of_last = std::prev(members_.end(), static_cast<ptrdiff_t>(last))->first;
  std::set<uint64_t> best;
  for (const auto& [score, version] : best_first_ | std::views::take(policy_.keep_best())) {
    best.insert(version);
  }
  const auto within = static_cast<double>(policy_.keep_within_seconds());
  std::set<uint64_t> expired;
  for (const auto& [commit_time_us, version] : oldest_first_) {
    const double age = absl::ToDoubleSeconds(now - absl::FromUnixMicros(commit_time_us));
    if (within > 0 && age < within) break;
    if (version < first_of_last && !best.contains(version)) expired.insert(version);
  }
  std::vector<std::string> names;
  names.reserve(expired.size());
  for (const uint64_t version : expired) names.push_back(members_.at(version).name);
  return names;
}

}  // namespace shardkeep::server
