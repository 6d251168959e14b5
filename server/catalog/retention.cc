#include "server/catalog/retention.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "absl/strings/numbers.h"
#include "common/limits.h"
#include "common/status.h"

namespace shardkeep::server {
namespace {

std::vector<bool> Best(const v1::Retention& policy, std::span<const v1::Checkpoint> run) {
  std::vector<std::pair<double, size_t>> scores;  // Higher is better, and then newer.
  for (size_t i = 0; i < run.size(); ++i) {
    const auto label = run[i].labels().find(policy.best_label());
    double number = 0;
    if (label != run[i].labels().end() && absl::SimpleAtod(label->second, &number) &&
        !std::isnan(number)) {
      scores.emplace_back(policy.best_is_highest() ? number : -number, i);
    }
  }
  // A misspelt label must not cost every checkpoint.
  std::vector<bool> best(run.size(), scores.empty() && policy.keep_best() > 0);
  std::ranges::sort(scores, std::greater());
  scores.resize(std::min<size_t>(scores.size(), policy.keep_best()));
  for (const auto& [score, i] : scores) best[i] = true;
  return best;
}

}  // namespace

absl::Status ValidateRetention(const v1::Retention& policy) {
  if ((policy.keep_best() > 0) == policy.best_label().empty()) {
    return InvalidArgument("keeping the best needs both how many and the label to rank them by");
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

std::vector<const v1::Checkpoint*> Expired(const v1::Retention& policy,
                                           std::span<const v1::Checkpoint> run, absl::Time now) {
  if (KeepsEverything(policy)) return {};
  const std::vector<bool> best = Best(policy, run);
  const auto every = static_cast<int64_t>(policy.keep_every_steps());
  const auto within = static_cast<double>(policy.keep_within_seconds());
  std::vector<const v1::Checkpoint*> expired;
  for (size_t i = 0; i + std::max(1U, policy.keep_last()) < run.size(); ++i) {
    const v1::Checkpoint& checkpoint = run[i];
    const double age =
        absl::ToDoubleSeconds(now - absl::FromUnixMicros(checkpoint.commit_time_us()));
    const bool kept = checkpoint.pinned() || best[i] || (within > 0 && age < within) ||
                      (every > 0 && checkpoint.has_step() && checkpoint.step() % every == 0);
    if (!kept) expired.push_back(&checkpoint);
  }
  return expired;
}

}  // namespace shardkeep::server
