// Tells the server how far a rank has got, often enough for its deadline and no more.
#pragma once

#include <algorithm>
#include <chrono>

#include "client/rpc/stream.h"
#include "shardkeep/v1/types.pb.h"

namespace shardkeep::internal {

// `Request` is the session's message, which has `progress_bytes`.
template <typename Request>
class ProgressReporter {
 public:
  ProgressReporter(Stream& session, CallMonitor& monitor) : session_(session), monitor_(monitor) {}

  // Call it every tick. It also notices the end of the session. The server has nothing to say
  // meanwhile but that it is still there.
  absl::Status operator()() {
    const absl::StatusOr<std::optional<Inbound>> heard = session_.TryReceive();
    if (!heard.ok()) return heard.status();
    if (heard->has_value()) monitor_.Alive();

    const auto now = std::chrono::steady_clock::now();
    const absl::Duration interval = std::min(absl::Milliseconds(250), monitor_.timeout() / 8);
    if (absl::FromChrono(now - told_at_) < interval) return absl::OkStatus();
    Request request;
    bool has_news = monitor_.moved_bytes() != told_bytes_;
    // A save has a deadline at the server too, which must know why no bytes move.
    if constexpr (requires { request.heard(); }) {
      if (v1::Heartbeat news; monitor_.TakeNews(&news)) {
        *request.mutable_heard() = std::move(news);
        has_news = true;
      }
    }
    if (!has_news) return absl::OkStatus();
    told_at_ = now;
    told_bytes_ = monitor_.moved_bytes();
    request.set_progress_bytes(told_bytes_ - start_bytes_);
    return session_.Send(Encode(request), monitor_.tick());
  }

 private:
  Stream& session_;
  CallMonitor& monitor_;
  const int64_t start_bytes_ = monitor_.moved_bytes();
  int64_t told_bytes_ = start_bytes_;
  std::chrono::steady_clock::time_point told_at_;
};

}  // namespace shardkeep::internal
