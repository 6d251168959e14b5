#include "client/operations/collect.h"

#include "absl/time/clock.h"
#include "common/status.h"

namespace shardkeep::internal {

absl::StatusOr<CollectResult> CollectWhenAllowed(
    const Client& client, bool dry_run, const CallOptions& call,
    const std::function<void(absl::Duration)>& on_wait) {
  const absl::Time deadline = absl::Now() + call.timeout;
  while (true) {
    ASSIGN_OR_RETURN(const CollectResult result, Admin(client).Collect(dry_run, call));
    if (result.wait == absl::ZeroDuration()) return result;
    const absl::Time allowed = absl::Now() + result.wait;
    if (allowed > deadline) {
      return Error(absl::StatusCode::kFailedPrecondition,
                   "the server has just started, and collects nothing for another {}",
                   absl::FormatDuration(absl::Ceil(result.wait, absl::Seconds(1))));
    }
    if (on_wait) on_wait(result.wait);
    while (absl::Now() < allowed) {
      if (call.keep_going && !call.keep_going(0)) return absl::CancelledError("cancelled");
      absl::SleepFor(absl::Milliseconds(50));
    }
  }
}

}  // namespace shardkeep::internal
