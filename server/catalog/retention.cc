#include "server/catalog/retention.h"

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

void PutInRun(const v1::Checkpoint& checkpoint, RetainedRun& run) {
  const auto score = checkpoint.labels().find(run.policy().best_label);
  run.Put({.version = checkpoint.version(),
           .name = checkpoint.name(),
           .commit_time = absl::FromUnixMicros(checkpoint.commit_time_us()),
           .step = checkpoint.has_step() ? std::optional(checkpoint.step()) : std::nullopt,
           .score = score == checkpoint.labels().end() ? nullptr : &score->second,
           .is_held = checkpoint.pinned() || !checkpoint.tags().empty()});
}

}  // namespace shardkeep::server
