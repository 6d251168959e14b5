// How long one call goes on: its progress, its deadline, its cancellation and its helper threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "absl/functional/function_ref.h"
#include "client/rpc/connection.h"
#include "common/clock.h"

namespace shardkeep::v1 {
class Heartbeat;
}  // namespace shardkeep::v1

namespace shardkeep::internal {

// Asked at least every kTick by whatever waits. An error ends the wait with that error.
using Tick = std::function<absl::Status()>;
inline constexpr absl::Duration kTick = absl::Milliseconds(50);

// Belongs to the calling thread, except where noted.
class CallMonitor {
 public:
  // The deadline is `grace` longer than the timeout, for when the server has a better error to
  // give. `party` is from PartyOf, for a call that moves pieces.
  CallMonitor(Connection& connection, const CallOptions& call, std::string party = "",
              absl::Duration grace = {}, const Clock& clock = Clock::Real());

  Connection& connection() const { return connection_; }
  const std::string& party() const { return party_; }
  const CallOptions& call() const { return call_; }
  const Clock& clock() const { return clock_; }
  absl::Duration timeout() const { return call_.timeout; }
  absl::Duration grace() const { return grace_; }
  absl::Time alive_at() const { return absl::FromUnixNanos(alive_at_ns_); }
  int64_t gains() const { return gains_; }

  // Both put off the deadline, from any thread.
  void Alive() { alive_at_ns_ = absl::ToUnixNanos(Now()); }
  void Progress(int64_t bytes) {
    moved_bytes_ += bytes;
    Alive();
  }
  // Notes progress that a retry will not have to make again, from any thread.
  void Gain() {
    ++gains_;
    refusals_ = 0;
  }
  // Notes, from any thread, that a proxy reset a stream at once. If it keeps that up, it has a rule
  // against the stream and there is no use in retrying.
  void NoteRefusal() { ++refusals_; }
  // Only grows, even when work is done over.
  int64_t moved_bytes() const { return moved_bytes_; }
  // Starts the count that the caller sees from 0 again.
  void Rewind() { rewound_bytes_ = moved_bytes_; }

  // Takes a heartbeat from any of the call's streams, on any thread.
  void Hear(const v1::Heartbeat& heartbeat, Purpose purpose);
  // What data streams have heard since the last time. False, and nothing is set, if there was no
  // news.
  bool TakeNews(v1::Heartbeat* news);

  // Marks a failure of the caller's own, such as a callback's, as not worth retrying. Any thread.
  absl::Status Fatal(absl::Status status);

  // Fails once the caller has cancelled or the deadline has passed.
  const Tick& tick() const { return tick_; }

  // Whether another attempt could go better than one that ended so.
  bool MayPass(const absl::Status& status) const;
  // To end a message with: what the server was last waiting for, unless bytes have moved since.
  std::string HoldUp();

  // Runs `work` on `threads` new threads, and `supervise` on this one every tick until they end.
  // The first failure is returned, and reaches the threads through the tick that they are given.
  // This thread first runs `lead`, which is given that tick too.
  absl::Status RunThreads(
      int threads, absl::FunctionRef<absl::Status(const Tick&)> work,
      absl::FunctionRef<absl::Status()> supervise,
      absl::FunctionRef<absl::Status(const Tick&)> lead = [](const Tick&) {
        return absl::OkStatus();
      });

 private:
  absl::Time Now() const { return clock_.Steady(); }
  absl::Duration Since(absl::Time then) const { return Now() - then; }

  absl::Status Check();

  Connection& connection_;
  const CallOptions& call_;
  const std::string party_;
  const absl::Duration grace_;
  const Clock& clock_;
  const Tick tick_ = [this] { return Check(); };
  std::atomic<int64_t> alive_at_ns_ = absl::ToUnixNanos(Now());
  std::atomic<int64_t> moved_bytes_ = 0;
  std::atomic<bool> fatal_ = false;
  std::atomic<int64_t> gains_ = 0;
  std::atomic<int> refusals_ = 0;  // Since the last gain.
  int64_t rewound_bytes_ = 0;
  absl::Time asked_at_ = Now();
  bool cancelled_ = false;

  Mutex heard_mu_;
  bool queue_advanced_ ABSL_GUARDED_BY(heard_mu_) = false;
  std::string hold_up_ ABSL_GUARDED_BY(heard_mu_);
  bool hold_up_is_news_ ABSL_GUARDED_BY(heard_mu_) = false;
  int64_t hold_up_at_bytes_ ABSL_GUARDED_BY(heard_mu_) = 0;
};

}  // namespace shardkeep::internal
