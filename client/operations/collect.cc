#include "client/operations/collect.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/status.h"

namespace shardkeep::internal {

absl::StatusOr<CollectResult> CollectWhenAllowed(
    const Client& client, bool dry_run, const CallOptions& call,
    const std::function<void(absl::Duration)>& on_wait) {
  constexpr absl::Duration kStep = absl::Milliseconds(50);
  // Only the waits count. The call itself has the timeout, for as long as nothing makes progress.
  absl::Duration waited;
  while (true) {
    ASSIGN_OR_RETURN(const CollectResult result, Admin(client).Collect(dry_run, call));
    if (result.wait == absl::ZeroDuration()) return result;
    waited += result.wait;
    if (waited > call.timeout) {
      return Error(absl::StatusCode::kFailedPrecondition,
                   "the server has just started, and collects nothing for another {}",
                   absl::FormatDuration(absl::Ceil(result.wait, absl::Seconds(1))));
    }
    if (on_wait) on_wait(result.wait);
    for (absl::Duration left = result.wait; left > absl::ZeroDuration(); left -= kStep) {
      if (call.keep_going && !call.keep_going(0)) return absl::CancelledError("cancelled");
      absl::SleepFor(std::min(left, kStep));
    }
  }
}

}  // namespace shardkeep::internal
