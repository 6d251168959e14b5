// When a call tries again, how long it pauses first, and when it gives up.
#pragma once

#include <optional>

#include "client/rpc/call_monitor.h"

namespace shardkeep::internal {

// One for each call. It takes the time from the monitor's clock.
class Retrier {
 public:
  explicit Retrier(CallMonitor& monitor) : monitor_(monitor), clock_(monitor.clock()) {}

  // Repeats `attempt`, with backoff, while it fails with UNAVAILABLE and time remains.
  absl::Status Run(absl::FunctionRef<absl::Status()> attempt);
  bool WorthRetrying(const absl::Status& status) const;

 private:
  // Notes a failed attempt. False if the call has been getting nowhere for too long.
  bool IsStillHopeful(absl::Time attempted, bool gained);
  // CANCELLED if the caller has cancelled, and `unreachable` if time has run out.
  absl::Status Pause(absl::Time started, const absl::Status& unreachable);

  CallMonitor& monitor_;
  const Clock& clock_;
  absl::Duration pause_;
  std::optional<absl::Time> stuck_since_;
  // Attempts that reached a server, and those that ended in a fault that seldom passes.
  int setbacks_ = 0;
  int strikes_ = 0;
};

}  // namespace shardkeep::internal
