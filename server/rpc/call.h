// Pumps one gRPC stream through its handler.
//
// A call has no thread of its own. Completions and wakers note what happened and schedule Drive,
// which runs the handler until it has to wait. One request is read ahead and one reply queued, so
// the network and the disk work at once, and a call holds at most four messages. Heartbeats come
// and go without the handler, which may be blocked or not made yet.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>
#include <grpcpp/support/byte_buffer.h>

#include <atomic>
#include <memory>
#include <optional>

#include "server/rpc/serving.h"

namespace shardkeep::server {

// Every tag on the completion queue is one of these, run once and then deleted.
class Completion {
 public:
  using Function = std::function<void(bool ok)>;

  explicit Completion(Function function) : function_(std::move(function)) { made_ = true; }

  void operator()(bool ok) const {
    if (made_) function_(ok);
  }

 private:
  const Function function_;
  // The queue orders these two already, but where ThreadSanitizer cannot see it.
  std::atomic<bool> made_ = false;
};

// Its pending completions and tasks own it.
class Call final : public Lane::Occupant, public std::enable_shared_from_this<Call> {
 public:
  using Stream = grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  // `keep` is held until the call is destroyed.
  Call(const Method& method, Lane& lane, const Serving& serving, std::shared_ptr<const void> keep);

  // Passes `request` what gRPC needs to offer a call. Runs `accepted` if a client arrives.
  void Await(const std::function<void(grpc::ServerContext*, Stream*, void* tag)>& request,
             std::function<void()> accepted);

  void Admit() override;
  void EvictIfIdleFor(absl::Duration limit) override;
  void BeatIfDue(absl::Time now) override;

 private:
  // What Drive may do next.
  enum class Turn { kRest, kPoll, kEvict, kCleanUp };

  void Begin();
  std::string_view Header(const char* name) const;
  std::string Party() const;
  // A tag that runs `note` under the lock. Unless that returns false, as it does for a heartbeat,
  // the call has been active and is looked at.
  void* Tag(std::function<bool(bool ok)> note);
  void Wake() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Drive();
  Turn NextTurn(bool waiting);
  // Returns whether the handler is waiting.
  bool Advance();
  bool Deliver();
  void End(const absl::Status& status);
  // Returns whether the handler has any reason to hear of it.
  bool Arrive(bool ok) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void StartWrite(const Outbound& frame, bool is_heartbeat) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void StartOperations() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::shared_ptr<const void> keep_;
  const Method& method_;
  Lane& lane_;
  const Serving& serving_;
  grpc::ServerContext context_;
  Stream stream_{&context_};
  grpc::ByteBuffer arriving_;

  // Once the call has begun, only Drive touches these.
  std::optional<Caller> caller_;
  std::unique_ptr<Handler> handler_;
  bool told_of_end_ = false;

  Mutex mu_;
  bool begun_ ABSL_GUARDED_BY(mu_) = false;
  bool admitted_ ABSL_GUARDED_BY(mu_) = false;
  bool evicted_ ABSL_GUARDED_BY(mu_) = false;
  bool over_ ABSL_GUARDED_BY(mu_) = false;  // Finished, cancelled or disconnected.
  bool driving_ ABSL_GUARDED_BY(mu_) = false;
  bool woken_ ABSL_GUARDED_BY(mu_) = false;
  bool reading_ ABSL_GUARDED_BY(mu_) = false;
  bool requests_ended_ ABSL_GUARDED_BY(mu_) = false;
  bool writing_ ABSL_GUARDED_BY(mu_) = false;
  bool finishing_ ABSL_GUARDED_BY(mu_) = false;
  std::optional<Inbound> request_ ABSL_GUARDED_BY(mu_);
  std::optional<Outbound> reply_ ABSL_GUARDED_BY(mu_);
  std::optional<grpc::Status> outcome_ ABSL_GUARDED_BY(mu_);
  absl::Time active_at_ ABSL_GUARDED_BY(mu_);
  Pulse pulse_ ABSL_GUARDED_BY(mu_);
  std::optional<Outbound> heartbeat_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep::server
