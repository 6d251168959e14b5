#include "client/rpc/call_monitor.h"

#include <algorithm>
#include <optional>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "common/bytes.h"
#include "common/status.h"
#include "common/text.h"
#include "shardkeep/v1/types.pb.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kFirstPause = absl::Milliseconds(20);
constexpr absl::Duration kLongestPause = absl::Seconds(1);
// An attempt that got somewhere puts off the deadline, so those need bounds of their own.
constexpr int kMaxSetbacks = 200;
constexpr int kQuickSetbacks = 8;
constexpr int kMaxStrikes = 3;
constexpr int kMaxRefusals = 12;

bool SeldomPasses(const absl::Status& status) {
  const Reason reason = GetErrorInfo(status).reason;
  return reason == Reason::kDamagedInTransit || reason == Reason::kObjectStore;
}

}  // namespace

Watch::Watch(Connection& connection, const CallOptions& call, std::string party,
             absl::Duration grace)
    : connection_(connection), call_(call), party_(std::move(party)), grace_(grace) {}

void Watch::Hear(const v1::Heartbeat& heartbeat, Lane lane) {
  if (heartbeat.advancing()) Alive();
  const MutexLock lock(heard_mu_);
  queue_advanced_ |= heartbeat.advancing();
  if (heartbeat.waiting_for().empty()) return;
  hold_up_ = heartbeat.waiting_for();
  hold_up_is_news_ |= lane == Lane::kData;
  hold_up_at_bytes_ = moved_bytes_;
}

bool Watch::TakeNews(v1::Heartbeat* news) {
  const MutexLock lock(heard_mu_);
  if (!queue_advanced_ && !hold_up_is_news_) return false;
  news->set_advancing(std::exchange(queue_advanced_, false));
  if (std::exchange(hold_up_is_news_, false)) news->set_waiting_for(hold_up_);
  return true;
}

std::string Watch::HoldUp() {
  const MutexLock lock(heard_mu_);
  if (hold_up_.empty() || hold_up_at_bytes_ != moved_bytes_) return "";
  return " (it was waiting for " + Printable(hold_up_) + ")";
}

absl::Status Watch::Fatal(absl::Status status) {
  if (!status.ok()) fatal_ = true;
  return status;
}

absl::Status Watch::Check() {
  if (call_.keep_going && !cancelled_ && Since(asked_at_) >= kTick / 2) {
    cancelled_ = !call_.keep_going(moved_bytes_ - rewound_bytes_);
    asked_at_ = Now();
  }
  if (cancelled_) return absl::CancelledError("the call was cancelled");
  if (Since(alive_at_) <= call_.timeout + grace_) return absl::OkStatus();
  return Error(absl::StatusCode::kDeadlineExceeded, "no progress with the server at {} for {}{}",
               Printable(connection_.options().address), absl::FormatDuration(call_.timeout),
               HoldUp());
}

bool Watch::WorthRetrying(const absl::Status& status) const {
  return absl::IsUnavailable(status) && !fatal_ && refusals_ < kMaxRefusals &&
         (strikes_ < kMaxStrikes || !SeldomPasses(status));
}

absl::Status Watch::Retry(absl::FunctionRef<absl::Status()> attempt) {
  if (call_.timeout <= absl::ZeroDuration()) return InvalidArgument("a timeout must be positive");
  const Instant started = Now();
  absl::Duration pause = kFirstPause;
  std::optional<Instant> stuck_since;
  absl::Status setback;  // The last, which may be why time ran out.
  for (int setbacks = 0;; pause = std::min(2 * pause, kLongestPause)) {
    const Instant attempted = Now();
    const int64_t gains = gains_;
    absl::Status status = attempt();
    if (absl::IsDeadlineExceeded(status) && !setback.ok() && gains_ == gains) {
      return MakeError(status.code(),
                       fmt::format("{} (before that: {})", Message(status), Message(setback)),
                       GetErrorInfo(status));
    }
    if (!WorthRetrying(status)) return status;
    setback = status;
    if (SeldomPasses(status)) ++strikes_;
    absl::Status unreachable =
        SeldomPasses(status)
            ? status
            : Annotate(status, "cannot reach a server at " +
                                   Printable(connection_.options().address) + HoldUp());
    // A catalog that answers keeps the deadline away, although no data server may. But the time
    // for which an attempt was well, as in waiting for slower ranks, is not time spent stuck.
    const auto well_for = std::max(alive_at_.load(), attempted) - attempted;
    const bool fresh = gains_ > gains || absl::FromChrono(well_for) > call_.timeout;
    stuck_since = !stuck_since || fresh ? Now() : *stuck_since + well_for;
    if (Since(*stuck_since) > call_.timeout + grace_) return unreachable;
    if (alive_at_.load() > attempted) {
      if (++setbacks > kMaxSetbacks) return unreachable;
      if (setbacks <= kQuickSetbacks || gains_ > gains) pause = kFirstPause;
    }

    RETURN_IF_ERROR(connection_.Revive(call_));
    // With jitter, so that a job's ranks do not all come back at the same moment.
    const absl::Duration wait = pause * (0.5 + static_cast<double>(RandomId() % 1000) / 2000);
    for (const Instant paused = Now(); Since(paused) < wait;) {
      absl::SleepFor(std::min(kTick, wait - Since(paused)));
      absl::Status going = Check();
      if (absl::IsCancelled(going)) return going;
      if (!going.ok() ||
          (!connection_.reached() && Since(started) > connection_.options().connect_timeout)) {
        return unreachable;
      }
    }
  }
}

absl::Status Watch::RunThreads(int threads, absl::FunctionRef<absl::Status(const Tick&)> work,
                               absl::FunctionRef<absl::Status()> supervise) {
  struct {
    Mutex mu;
    CondVar finished;
    int running;
    absl::Status failure;
  } crew{.running = threads};
  const Tick first_failure = [&] {
    const MutexLock lock(crew.mu);
    return crew.failure;
  };
  const auto run = [&] {
    const absl::Status status = work(first_failure);
    const MutexLock lock(crew.mu);
    // A lasting failure counts for more than the broken streams that came with it.
    if (!status.ok() && WorthRetrying(crew.failure)) crew.failure = status;
    crew.failure.Update(status);
    if (--crew.running == 0) crew.finished.NotifyOne();
  };
  std::vector<std::jthread> workers;
  workers.reserve(threads);
  for (int i = 0; i < threads; ++i) workers.emplace_back(run);

  for (absl::Status status;; status = status.ok() ? supervise() : status) {
    if (status.ok()) status = Check();
    const MutexLock lock(crew.mu);
    crew.failure.Update(status);
    if (crew.running > 0) crew.finished.WaitFor(crew.mu, kTick);
    if (crew.running == 0) return crew.failure;
  }
}

}  // namespace shardkeep
