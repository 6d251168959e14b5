#include "server/rpc/call.h"

#include "proto/byte_buffer.h"
#include "proto/convert.h"
#include "server/store.h"

namespace shardkeep {
namespace {

absl::Status CheckRole(Needs needs, const Roles& roles) {
  // What it knows is stale. A client that dials again may find its successor.
  if (roles.store != nullptr && roles.store->ledger.replaced()) return roles.store->ledger.Health();
  if (needs == Needs::kCatalog && roles.store == nullptr) {
    return absl::FailedPreconditionError("this is a data server; connect to its catalog");
  }
  if (needs == Needs::kData && roles.link == nullptr) {
    return absl::FailedPreconditionError("this is a catalog; use the data servers that it names");
  }
  return absl::OkStatus();
}

}  // namespace

Call::Call(const Method& method, Lane& lane, const Serving& serving,
           std::shared_ptr<const void> keep)
    : keep_(std::move(keep)), method_(method), lane_(lane), serving_(serving) {}

void* Call::Tag(Completion::Function note) {
  return new Completion([self = shared_from_this(), note = std::move(note)](bool ok) {
    const MutexLock lock(self->mu_);
    note(ok);
    self->active_at_ = Clock::Real().Steady();
    self->StartOperations();
    self->Wake();
  });
}

void Call::Await(const std::function<void(grpc::ServerContext*, Stream*, void*)>& request,
                 std::function<void()> accepted) {
  void* done = Tag([this](bool) ABSL_NO_THREAD_SAFETY_ANALYSIS { over_ = true; });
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

void Call::Begin() {
  const auto header = context_.client_metadata().find("authorization");
  caller_.emplace(serving_.access,
                  header == context_.client_metadata().end()
                      ? std::string_view()
                      : std::string_view(header->second.data(), header->second.size()));
  if (const absl::Status known = caller_->Authenticate(); known.ok()) {
    lane_.Enter(*this);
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
  if (const absl::Status fit = CheckRole(method_.needs, serving_.roles); !fit.ok()) {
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
    handler_ = method_.make_handler({serving_.roles, *caller_, wake});
  }
  Handler::Step step = handler_->Poll();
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
  if (absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status)) {
    ++serving_.roles.metrics.refused_calls;
  }
  const WireStatus wire = ToWire(status);
  const MutexLock lock(mu_);
  outcome_.emplace(static_cast<grpc::StatusCode>(wire.code), wire.message, wire.details);
  StartOperations();
}

void Call::StartOperations() {
  if (over_ || finishing_) return;
  if (admitted_ && !outcome_ && !request_ && !requests_ended_ && !std::exchange(reading_, true)) {
    stream_.Read(&arriving_, Tag([this](bool ok) ABSL_NO_THREAD_SAFETY_ANALYSIS {
      reading_ = false;
      requests_ended_ = !ok;
      if (ok) request_ = TakeInbound(arriving_);
    }));
  }
  if (writing_) return;
  if (reply_) {
    writing_ = true;
    stream_.Write(ToByteBuffer(*reply_), Tag([this](bool ok) ABSL_NO_THREAD_SAFETY_ANALYSIS {
                    writing_ = false;
                    over_ |= !ok;
                  }));
    reply_.reset();
  } else if (outcome_) {
    finishing_ = true;
    stream_.Finish(*outcome_, Tag([](bool) {}));
  }
}

}  // namespace shardkeep
