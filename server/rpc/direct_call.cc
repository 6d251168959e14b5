#include "server/rpc/direct_call.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <csignal>

#include "absl/strings/str_replace.h"
#include "common/clock.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "shardkeep/v1/data.pb.h"

namespace shardkeep::server {
namespace {

// Heartbeats that go unacknowledged are how the server learns that a client's host has vanished.
constexpr uint32_t kLongestBeatMs = 20'000;

absl::StatusOr<const Method*> FindMethod(const Methods& methods, const std::string& name) {
  const auto found = methods.find("shardkeep.v1." + absl::StrReplaceAll(name, {{"/", "."}}));
  if (found != methods.end() && found->second.traffic == Traffic::kData) return &found->second;
  return Error(absl::StatusCode::kUnimplemented, "the direct channel has no method {}",
               Quote(name));
}

// Clients that do not say are told apart by their hosts.
std::string PartyOf(const v1::DirectCall& asked, int socket) {
  if (!asked.party().empty()) return asked.party();
  sockaddr_in6 peer{};
  socklen_t length = sizeof peer;
  getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &length);
  peer.sin6_port = 0;  // It lies at the same place in both families' addresses.
  return std::string(AsText(std::as_bytes(std::span(&peer, 1))));
}

void End(const DirectCall::Venue& venue, const std::shared_ptr<DirectLine>& line,
         const absl::Status& outcome) {
  const absl::Status posted = line->Post(FrameKind::kEnd, venue.serving.Conclude(outcome).details);
  venue.lobby.Return(line, outcome.ok() && posted.ok());
}

// sendfile has no flag to do without it.
void BlockSigpipe() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace

void DirectCall::Begin(const Venue& venue, const std::shared_ptr<DirectLine>& line,
                       const v1::DirectCall& asked, std::shared_ptr<const void> keep) {
  Caller caller(venue.serving.access, asked.authorization());
  if (const absl::Status known = caller.Authenticate(); !known.ok()) return End(venue, line, known);
  const absl::StatusOr<const Method*> method = FindMethod(venue.methods, asked.method());
  if (!method.ok()) return End(venue, line, method.status());
  ++venue.serving.roles.metrics.direct_calls;
  const auto call =
      std::make_shared<DirectCall>(venue, **method, std::move(caller), line, std::move(keep));
  call->self_ = call;
  const uint32_t beat_ms = asked.heartbeat_ms() == 0 ? kLongestBeatMs : asked.heartbeat_ms();
  call->pulse_.Start(absl::Milliseconds(std::min(beat_ms, kLongestBeatMs)), venue.lane);
  venue.lane.Enter(*call, PartyOf(asked, line->socket().descriptor()));
}

DirectCall::DirectCall(const Venue& venue, const Method& method, Caller caller,
                       std::shared_ptr<DirectLine> line, std::shared_ptr<const void> keep)
    : keep_(std::move(keep)),
      venue_(venue),
      method_(method),
      caller_(std::move(caller)),
      line_(std::move(line)) {}

void DirectCall::Admit() {
  admitted_ = true;
  Schedule();
}

void DirectCall::Schedule() {
  if (self_) venue_.lane.threads().Run([self = std::move(self_)] { self->Run(); });
}

void DirectCall::EvictIfIdleFor(absl::Duration limit) {
  const absl::Time idle_since = absl::FromUnixNanos(idle_since_ns_);
  if (Clock::Real().Steady() - idle_since >= limit) line_->socket().Cut();
}

void DirectCall::BeatIfDue(absl::Time now) {
  // A reply that is on its way says as much as a heartbeat would.
  if (!line_mu_.try_lock()) return;
  absl::Status sent;
  if (const auto due = pulse_.BeatIfDue(now, venue_.lane, admitted_, venue_.serving)) {
    const absl::StatusOr<bool> flushed = line_->socket().Flush();
    if (flushed.value_or(false))
      sent = line_->Post(FrameKind::kHeartbeat, due->SerializeAsString());
    sent.Update(flushed.ok() ? line_->socket().Flush().status() : flushed.status());
  }
  line_mu_.unlock();
  if (sent.ok()) return;
  line_->socket().Cut();
  Schedule();  // So that a client which has gone leaves the queue.
}

void DirectCall::Run() {
  BlockSigpipe();
  const absl::Status outcome = admitted_ ? Converse() : absl::UnavailableError("the client left");
  venue_.lane.Leave(*this);
  if (reply_cut_short_) line_->socket().Cut();
  End(venue_, line_, outcome);
}

absl::Status DirectCall::Converse() {
  RETURN_IF_ERROR(venue_.serving.CheckRole(method_.role));
  const std::unique_ptr<Handler> handler = method_.make_handler(
      {venue_.serving.roles, caller_, [] {}, venue_.lane, /*takes_files=*/true});
  for (;;) {
    const Handler::Step step = handler->Poll();
    if (const auto* outcome = std::get_if<absl::Status>(&step)) return *outcome;
    CHECK(!std::holds_alternative<Handler::Hold>(step));
    const auto* reply = std::get_if<Outbound>(&step);
    RETURN_IF_ERROR(reply != nullptr ? Reply(*reply) : Deliver(*handler));
    NoteMessage();
  }
}

absl::Status DirectCall::Deliver(Handler& handler) {
  const auto next = [this] {
    const MutexLock lock(line_mu_);
    return line_->TryReceive(kMaxMessageBytes);
  };
  for (;;) {
    ASSIGN_OR_RETURN(const std::optional<DirectFrame> frame, next());
    if (!frame) {
      RETURN_IF_ERROR(Await(POLLIN));
      continue;
    }
    RETURN_IF_ERROR(venue_.serving.CheckRole(method_.role));
    if (frame->kind == FrameKind::kEnd) return handler.OnRequestsEnd();
    if (frame->kind != FrameKind::kMessage) return InvalidArgument("a frame is out of place");
    return handler.OnRequest({{AsBytes(frame->head)}, nullptr, this});
  }
}

absl::StatusOr<size_t> DirectCall::ReceiveSome(MutableBytes out) {
  for (;;) {
    {
      const MutexLock lock(line_mu_);
      ASSIGN_OR_RETURN(const size_t got, line_->TryReceivePayload(out));
      if (got > 0) return got;
    }
    RETURN_IF_ERROR(Await(POLLIN));
  }
}

absl::Status DirectCall::Reply(const Outbound& reply) {
  const MutexLock lock(line_mu_);
  absl::Status sent = line_->Send(reply, [this] { return Await(POLLOUT); });
  reply_cut_short_ = !sent.ok();
  return sent;
}

// Between frames a client may be busy for any time, as it is while it hashes unchanged pieces.
absl::Status DirectCall::Await(int16_t event) {
  const bool is_inside_frame = event == POLLIN && line_->is_inside_frame();
  const absl::Time since = Clock::Real().Steady() - waited_;
  idle_since_ns_ = absl::ToUnixNanos(since);
  pollfd waiting{line_->socket().descriptor(), event};
  const auto limit_ms = static_cast<int>(absl::ToInt64Milliseconds(venue_.stall_limit));
  const int ready = poll(&waiting, 1, is_inside_frame ? limit_ms : -1);
  idle_since_ns_ = INT64_MAX;
  waited_ = Clock::Real().Steady() - since;
  return ready != 0 ? absl::OkStatus() : absl::UnavailableError("the rest of a frame did not come");
}

void DirectCall::NoteMessage() {
  waited_ = absl::ZeroDuration();
  venue_.lane.NoteMessage();
}

}  // namespace shardkeep::server
