#include "client/rpc/retrier.h"

#include <algorithm>

#include "common/bytes.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

constexpr absl::Duration kFirstPause = absl::Milliseconds(20);
constexpr absl::Duration kLongestPause = absl::Seconds(1);
// An attempt that got somewhere puts off the deadline, so those need bounds of their own.
constexpr int kMaxSetbacks = 200;
constexpr int kQuickSetbacks = 8;
constexpr int kMaxStrikes = 3;

bool SeldomPasses(const absl::Status& status) {
  const Reason reason = GetErrorInfo(status).reason;
  return reason == Reason::kDamagedInTransit || reason == Reason::kObjectStore;
}

}  // namespace

bool Retrier::WorthRetrying(const absl::Status& status) const {
  return monitor_.MayPass(status) && (strikes_ < kMaxStrikes || !SeldomPasses(status));
}

absl::Status Retrier::Run(absl::FunctionRef<absl::Status()> attempt) {
  if (monitor_.timeout() <= absl::ZeroDuration())
    return InvalidArgument("a timeout must be positive");
  const Connection& connection = monitor_.connection();
  const absl::Time started = clock_.Steady();
  absl::Status setback;  // The last, which may be why time ran out.
  for (pause_ = kFirstPause;; pause_ = std::min(2 * pause_, kLongestPause)) {
    const absl::Time attempted = clock_.Steady();
    const int64_t gains = monitor_.gains();
    absl::Status status = attempt();
    const bool gained = monitor_.gains() > gains;
    if (absl::IsDeadlineExceeded(status) && !setback.ok() && !gained) {
      return MakeError(status.code(),
                       fmt::format("{} (before that: {})", Message(status), Message(setback)),
                       GetErrorInfo(status));
    }
    if (!WorthRetrying(status)) return status;
    setback = status;
    if (SeldomPasses(status)) {
      ++strikes_;
    } else {
      status = Annotate(status, "cannot reach a server at " +
                                    Printable(connection.options().address) + monitor_.HoldUp());
    }
    if (!IsStillHopeful(attempted, gained)) return status;
    RETURN_IF_ERROR(connection.Revive(monitor_.call()));
    RETURN_IF_ERROR(Pause(started, status));
  }
}

// A catalog that answers keeps the deadline away, although no data server may. But the time for
// which an attempt was well, as in waiting for slower ranks, is not time spent stuck.
bool Retrier::IsStillHopeful(absl::Time attempted, bool gained) {
  const absl::Time now = clock_.Steady();
  const absl::Duration well_for = std::max(monitor_.alive_at(), attempted) - attempted;
  const bool fresh = !stuck_since_ || gained || well_for > monitor_.timeout();
  stuck_since_ = fresh ? now : *stuck_since_ + well_for;
  if (now - *stuck_since_ > monitor_.timeout() + monitor_.grace()) return false;
  if (well_for == absl::ZeroDuration()) return true;
  if (++setbacks_ <= kQuickSetbacks || gained) pause_ = kFirstPause;
  return setbacks_ <= kMaxSetbacks;
}

absl::Status Retrier::Pause(absl::Time started, const absl::Status& unreachable) {
  const Connection& connection = monitor_.connection();
  // With jitter, so that a job's ranks do not all come back at the same moment.
  const absl::Time end =
      clock_.Steady() + pause_ * (0.5 + static_cast<double>(RandomId() % 1000) / 2000);
  while (clock_.Steady() < end) {
    clock_.Sleep(std::min(kTick, end - clock_.Steady()));
    absl::Status going = monitor_.tick()();
    if (absl::IsCancelled(going)) return going;
    if (!going.ok() || (!connection.reached() &&
                        clock_.Steady() - started > connection.options().connect_timeout)) {
      return unreachable;
    }
  }
  return absl::OkStatus();
}

}  // namespace shardkeep::internal
