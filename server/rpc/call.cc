#include "server/rpc/call.h"

#include "absl/strings/numbers.h"
#include "common/clock.h"
#include "transport/byte_buffer.h"
#include "transport/convert.h"
#include "transport/heartbeat.h"

namespace shardkeep::server {

Call::Call(const Method& method, Lane& lane, const Serving& serving,
           std::shared_ptr<const void> keep)
    : keep_(std::move(keep)), method_(method), lane_(lane), serving_(serving) {}

void* Call::Tag(std::function<bool(bool ok)> note) {
  return new Completion([self = shared_from_this(), note = std::move(note)](bool ok) {
    const MutexLock lock(self->mu_);
    const bool is_news = note(ok);
    self->StartOperations();
    if (!is_news) return;
    if (self->admitted_) self->lane_.NoteMessage();
    self->active_at_ = Clock::Real().Steady();
    self->Wake();
  });
}

void Call::Await(const std::function<void(grpc::ServerContext*, Stream*, void*)>& request,
                 std::function<void()> accepted) {
  void* done = Tag([this](bool) ABSL_NO_THREAD_SAFETY_ANALYSIS { return over_ = true; });
  context_.AsyncNotifyWhenDone(done);
  request(
      &context_, &stream_,
      new Completion([self = shared_from_this(), done, accepted = std::move(accepted)](bool ok) {
        // gRPC delivers `done` only for a call that started.
        if (!ok) return delete static_cast<Completion*>(done);
        accepted();
        self->Begin();
      }));
}

std::string_view Call::Header(const char* name) const {
  const auto found = context_.client_metadata().find(name);
  if (found == context_.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

// Clients that do not say are told apart by their hosts.
std::string Call::Party() const {
  if (const std::string_view said = Header(kPartyHeader); !said.empty()) return std::string(said);
  const std::string peer = context_.peer();
  return peer.substr(0, peer.rfind(':'));
}

void Call::Begin() {
  caller_.emplace(serving_.access, Header("authorization"));
  if (uint32_t ms = 0; absl::SimpleAtoi(std::string(Header(kHeartbeatHeader)), &ms)) {
    const MutexLock lock(mu_);
    pulse_.Start(absl::Milliseconds(ms), lane_);
  }
  if (const absl::Status known = caller_->Authenticate(); known.ok()) {
    lane_.Enter(*this, Party());
  } else {
    End(known);
  }
  const MutexLock lock(mu_);
  begun_ = true;
  Wake();
}

void Call::Admit() {
  const MutexLock lock(mu_);
  admitted_ = true;
  active_at_ = Clock::Real().Steady();
  StartOperations();
  Wake();
}

void Call::EvictIfIdleFor(absl::Duration limit) {
  const MutexLock lock(mu_);
  if (driving_ || Clock::Real().Steady() - active_at_ < limit) return;
  // A status would wait behind the reply that the client is not taking.
  if (writing_ || finishing_) context_.TryCancel();
  evicted_ = true;
  Wake();
}

void Call::BeatIfDue(absl::Time now) {
  const MutexLock lock(mu_);
  const std::optional<v1::Heartbeat> due = pulse_.BeatIfDue(now, lane_, admitted_, serving_);
  if (!due) return;
  heartbeat_ = EncodeHeartbeat(*due);
  StartOperations();
}

void Call::Wake() {
  woken_ = true;
  if (!begun_ || std::exchange(driving_, true)) return;
  lane_.threads().Run([self = shared_from_this()] { self->Drive(); });
}

void Call::Drive() {
  for (bool waiting = false;;) {
    switch (NextTurn(waiting)) {
      case Turn::kRest:
        return;
      case Turn::kPoll:
        waiting = Advance();
        break;
      case Turn::kEvict:
        End(absl::UnavailableError("the stream was idle while others waited"));
        break;
      case Turn::kCleanUp:  // `driving_` stays set, so this is the last turn.
        handler_ = nullptr;
        lane_.Leave(*this);
        return;
    }
  }
}

Call::Turn Call::NextTurn(bool waiting) {
  const MutexLock lock(mu_);
  const bool woken = std::exchange(woken_, false);
  if (over_) return Turn::kCleanUp;
  if (evicted_ && !outcome_) return Turn::kEvict;
  if (admitted_ && !outcome_ && !reply_ && (woken || !waiting)) return Turn::kPoll;
  driving_ = false;
  active_at_ = Clock::Real().Steady();
  return Turn::kRest;
}

bool Call::Advance() {
  if (const absl::Status fit = serving_.CheckRole(method_.role); !fit.ok()) {
    End(fit);
    return false;
  }
  if (!handler_) {
    const Waker wake = [weak = weak_from_this()] {
      if (const std::shared_ptr<Call> self = weak.lock()) {
        const MutexLock lock(self->mu_);
        self->Wake();
      }
    };
    handler_ = method_.make_handler({serving_.roles, *caller_, wake, lane_});
  }
  Handler::Step step = handler_->Poll();
  if (std::holds_alternative<Handler::Hold>(step)) return true;
  if (std::holds_alternative<Handler::Wait>(step)) return !Deliver();
  if (const auto* status = std::get_if<absl::Status>(&step)) {
    End(*status);
    return false;
  }
  const MutexLock lock(mu_);
  reply_ = std::get<Outbound>(std::move(step));
  StartOperations();
  return false;
}

// Returns whether there was anything to deliver.
bool Call::Deliver() {
  std::optional<Inbound> request;
  {
    const MutexLock lock(mu_);
    request.swap(request_);
    if (!request && (!requests_ended_ || std::exchange(told_of_end_, true))) return false;
    StartOperations();
  }
  const absl::Status status = request ? handler_->OnRequest(*request) : handler_->OnRequestsEnd();
  if (!status.ok()) End(status);
  return true;
}

void Call::End(const absl::Status& status) {
  handler_ = nullptr;
  const WireStatus wire = serving_.Conclude(status);
  const MutexLock lock(mu_);
  outcome_.emplace(static_cast<grpc::StatusCode>(wire.code), wire.message, wire.details);
  StartOperations();
}

bool Call::Arrive(bool ok) {
  reading_ = false;
  requests_ended_ = !ok;
  if (!ok) return true;
  Inbound frame = TakeInbound(arriving_);
  if (v1::Heartbeat answer; DecodeHeartbeat(frame, &answer)) return false;
  request_ = std::move(frame);
  return true;
}

void Call::StartWrite(const Outbound& frame, bool is_heartbeat) {
  writing_ = true;
  stream_.Write(ToByteBuffer(frame),
                Tag([this, is_heartbeat](bool ok) ABSL_NO_THREAD_SAFETY_ANALYSIS {
                  writing_ = false;
                  over_ |= !ok;
                  return !ok || !is_heartbeat;
                }));
}

void Call::StartOperations() {
  if (over_ || finishing_) return;
  if (admitted_ && !outcome_ && !request_ && !requests_ended_ && !std::exchange(reading_, true)) {
    stream_.Read(&arriving_,
                 Tag([this](bool ok) ABSL_NO_THREAD_SAFETY_ANALYSIS { return Arrive(ok); }));
  }
  if (writing_) return;
  if (heartbeat_ && !outcome_) {
    StartWrite(*std::exchange(heartbeat_, std::nullopt), /*is_heartbeat=*/true);
  } else if (reply_) {
    StartWrite(*std::exchange(reply_, std::nullopt), /*is_heartbeat=*/false);
  } else if (outcome_) {
    finishing_ = true;
    stream_.Finish(*outcome_, Tag([](bool) { return true; }));
  }
}

}  // namespace shardkeep::server
