#include "client/rpc/call_monitor.h"

#include <thread>
#include <vector>

#include "common/status.h"
#include "common/text.h"
#include "shardkeep/v1/types.pb.h"

namespace shardkeep::internal {
namespace {

constexpr int kMaxRefusals = 12;

}  // namespace

CallMonitor::CallMonitor(Connection& connection, const CallOptions& call, std::string party,
                         absl::Duration grace, const Clock& clock)
    : connection_(connection),
      call_(call),
      party_(std::move(party)),
      grace_(grace),
      clock_(clock) {}

void CallMonitor::Hear(const v1::Heartbeat& heartbeat, Purpose purpose) {
  if (heartbeat.advancing()) Alive();
  const MutexLock lock(heard_mu_);
  queue_advanced_ |= heartbeat.advancing();
  if (heartbeat.waiting_for().empty()) return;
  hold_up_ = heartbeat.waiting_for();
  hold_up_is_news_ |= purpose == Purpose::kData;
  hold_up_at_bytes_ = moved_bytes_;
}

bool CallMonitor::TakeNews(v1::Heartbeat* news) {
  const MutexLock lock(heard_mu_);
  if (!queue_advanced_ && !hold_up_is_news_) return false;
  news->set_advancing(std::exchange(queue_advanced_, false));
  if (std::exchange(hold_up_is_news_, false)) news->set_waiting_for(hold_up_);
  return true;
}

std::string CallMonitor::HoldUp() {
  const MutexLock lock(heard_mu_);
  if (hold_up_.empty() || hold_up_at_bytes_ != moved_bytes_) return "";
  return " (it was waiting for " + Printable(hold_up_) + ")";
}

absl::Status CallMonitor::Fatal(absl::Status status) {
  if (!status.ok()) fatal_ = true;
  return status;
}

absl::Status CallMonitor::Check() {
  if (call_.keep_going && !cancelled_ && Since(asked_at_) >= kTick / 2) {
    cancelled_ = !call_.keep_going(moved_bytes_ - rewound_bytes_);
    asked_at_ = Now();
  }
  if (cancelled_) return absl::CancelledError("the call was cancelled");
  if (Since(alive_at()) <= call_.timeout + grace_) return absl::OkStatus();
  return Error(absl::StatusCode::kDeadlineExceeded, "no progress with the server at {} for {}{}",
               Printable(connection_.options().address), absl::FormatDuration(call_.timeout),
               HoldUp());
}

bool CallMonitor::MayPass(const absl::Status& status) const {
  return absl::IsUnavailable(status) && !fatal_ && refusals_ < kMaxRefusals;
}

absl::Status CallMonitor::RunThreads(int threads, absl::FunctionRef<absl::Status(const Tick&)> work,
                                     absl::FunctionRef<absl::Status()> supervise,
                                     absl::FunctionRef<absl::Status(const Tick&)> lead) {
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
    // A failure with a cause counts for more than the broken streams that came with it.
    const bool only_broke = GetErrorInfo(crew.failure).reason == Reason::kUnspecified;
    if (!status.ok() && MayPass(crew.failure) && (only_broke || !MayPass(status)))
      crew.failure = status;
    crew.failure.Update(status);
    if (--crew.running == 0) crew.finished.NotifyOne();
  };
  std::vector<std::jthread> workers;
  workers.reserve(threads);
  for (int i = 0; i < threads; ++i) workers.emplace_back(run);

  for (absl::Status status = lead(first_failure);; status = status.ok() ? supervise() : status) {
    if (status.ok()) status = Check();
    const MutexLock lock(crew.mu);
    crew.failure.Update(status);
    if (crew.running > 0) crew.finished.WaitFor(crew.mu, kTick);
    if (crew.running == 0) return crew.failure;
  }
}

}  // namespace shardkeep::internal
