// Each call has a completion queue of its own, which the waiting thread drives. So there is no
// background thread to hand messages to, and a read is always pending, so that a server's early
// error is seen even in the middle of sending.
#include "client/stream.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <array>
#include <chrono>
#include <vector>

#include "common/status.h"
#include "common/text.h"
#include "proto/byte_buffer.h"
#include "proto/convert.h"

namespace shardkeep {
namespace {

Tick Within(std::chrono::milliseconds limit) {
  return [deadline = std::chrono::steady_clock::now() + limit] {
    return std::chrono::steady_clock::now() < deadline ? absl::OkStatus()
                                                       : absl::DeadlineExceededError("");
  };
}

}  // namespace

class Stream::Call {
 public:
  Call(Connection& connection, std::shared_ptr<grpc::Channel> given, std::string_view method,
       const std::string& server)
      : channel(std::move(given)),
        method_(fmt::format("/shardkeep.v1.{}", method)),
        server_(server) {
    if (const std::string& token = connection.options().token; !token.empty()) {
      context.AddMetadata("authorization", "Bearer " + token);
    }
    stream = grpc::GenericStub(channel).PrepareCall(&context, method_, &queue_);
    stream->StartCall(Begin(kWrite));
    stream->Read(&buffer_, Begin(kRead));
  }

  enum Operation { kWrite, kRead, kFinish };

  void* Begin(Operation operation) {
    pending[operation] = true;
    return &pending[operation];
  }
  bool idle() const { return !pending[kWrite] && !pending[kRead] && !pending[kFinish]; }

  // Handles one completion, if any comes within `limit`.
  bool Step(absl::Duration limit) {
    void* tag = nullptr;
    bool ok = false;
    const gpr_timespec deadline =
        gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                     gpr_time_from_micros(absl::ToInt64Microseconds(limit), GPR_TIMESPAN));
    if (queue_.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) return false;
    *static_cast<bool*>(tag) = false;
    if (tag == &pending[kWrite]) {
      writable = writable && ok;
    } else if (tag == &pending[kFinish]) {
      outcome = Translate(status_);
    } else if (ok) {
      answered = true;
      arrived_ = TakeInbound(buffer_);
    } else {
      stream->Finish(&status_, Begin(kFinish));
    }
    return true;
  }

  template <typename Done>
  absl::Status Await(const Tick& tick, const Done& done) {
    while (!done()) {
      RETURN_IF_ERROR(tick());
      Step(kTick);
    }
    return absl::OkStatus();
  }

  bool has_message() const { return arrived_.has_value(); }
  std::optional<Inbound> TakeMessage() {
    if (arrived_) stream->Read(&buffer_, Begin(kRead));
    return std::exchange(arrived_, std::nullopt);
  }

  // Waits for the outcome, dropping messages.
  absl::Status Drain(const Tick& tick) {
    return Await(tick, [&] {
      TakeMessage();
      return outcome && idle();
    });
  }

  absl::Status Failure() const {
    return outcome->ok() ? absl::InternalError("the server ended the call early") : *outcome;
  }

  // gRPC holds a cancelled write until the peer has taken the bytes or the connection times out.
  // Such a call waits here, so that a frozen server cannot keep the caller from returning.
  static void Bury(std::unique_ptr<Call> call) {
    static auto* const mu = new Mutex;
    static auto* const stuck = new std::vector<std::unique_ptr<Call>>;
    const MutexLock lock(*mu);
    std::erase_if(*stuck, [](const std::unique_ptr<Call>& old) {
      while (old->Step(absl::ZeroDuration())) old->TakeMessage();
      return old->idle();
    });
    stuck->push_back(std::move(call));
  }

  const std::shared_ptr<grpc::Channel> channel;

 private:
  absl::Status Translate(const grpc::Status& status) {
    // We cancel only what we no longer listen to, so this came from a server that is shutting down
    // or wants its stream back.
    const bool broken = status.error_code() == grpc::CANCELLED && status.error_details().empty();
    const int code = broken ? grpc::UNAVAILABLE : status.error_code();
    if (code != grpc::UNAVAILABLE || !status.error_details().empty()) answered = true;
    absl::Status ended = FromWire({code, status.error_message(), status.error_details()});
    return server_.empty() ? ended : Annotate(ended, "data server " + Printable(server_));
  }

  const std::string method_;
  const std::string server_;
  grpc::CompletionQueue queue_;
  grpc::ByteBuffer buffer_;
  grpc::Status status_;
  std::optional<Inbound> arrived_;

 public:
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
  std::array<bool, 3> pending{};
  bool writable = true;
  bool answered = false;
  std::optional<absl::Status> outcome;
};

Stream::Stream(Connection& connection, Lane lane, std::string_view method, std::string server)
    : connection_(connection),
      lane_(lane),
      server_(std::move(server)),
      call_(std::make_unique<Call>(connection, connection.Take(lane, server_), method, server_)) {}

Stream::~Stream() {
  const bool broken = call_->outcome && absl::IsUnavailable(*call_->outcome);
  if (call_->answered) connection_.SetReached();
  if (!call_->outcome) call_->context.TryCancel();
  const bool stuck = !call_->Drain(Within(std::chrono::milliseconds(500))).ok();
  if (broken && lane_ == Lane::kData) connection_.Avoid(server_);
  connection_.Return(lane_, server_, call_->channel, broken || stuck);
  if (stuck) Call::Bury(std::move(call_));
}

absl::Status Stream::Send(const Outbound& frame, const Tick& tick, bool last) {
  Call& call = *call_;
  RETURN_IF_ERROR(call.Await(tick, [&] { return !call.pending[Call::kWrite]; }));
  if (!call.writable || call.outcome) {
    RETURN_IF_ERROR(call.Drain(tick));
    return call.Failure();
  }
  grpc::WriteOptions options;
  if (last) options.set_last_message();
  call.stream->Write(ToByteBuffer(frame), options, call.Begin(Call::kWrite));
  call.writable = !last;
  return absl::OkStatus();
}

absl::StatusOr<Inbound> Stream::Receive(const Tick& tick) {
  Call& call = *call_;
  RETURN_IF_ERROR(call.Await(tick, [&] { return call.has_message() || call.outcome; }));
  if (!call.has_message()) return call.Failure();
  return *call.TakeMessage();
}

absl::Status Stream::Receive(google::protobuf::MessageLite* message, const Tick& tick) {
  ASSIGN_OR_RETURN(const Inbound frame, Receive(tick));
  return Decode(frame, message).status();
}

absl::StatusOr<std::optional<Inbound>> Stream::TryReceive() {
  while (!call_->has_message() && call_->Step(absl::ZeroDuration())) continue;
  if (!call_->has_message() && call_->outcome) return call_->Failure();
  return call_->TakeMessage();
}

absl::Status Stream::Finish(const Tick& tick) {
  Call& call = *call_;
  RETURN_IF_ERROR(call.Await(tick, [&] { return !call.pending[Call::kWrite]; }));
  if (std::exchange(call.writable, false) && !call.outcome) {
    call.stream->WritesDone(call.Begin(Call::kWrite));
  }
  RETURN_IF_ERROR(call.Drain(tick));
  return *call.outcome;
}

void Stream::Farewell(const google::protobuf::MessageLite& message) {
  const Tick brief = Within(std::chrono::seconds(3));
  if (Send(Encode(message), brief, /*last=*/true).ok()) Finish(brief).IgnoreError();
}

absl::Status Ask(Connection& connection, std::string_view method,
                 const google::protobuf::MessageLite& request, google::protobuf::MessageLite* reply,
                 const CallOptions& call, absl::FunctionRef<bool(Watch&)> more,
                 absl::FunctionRef<void()> restart) {
  Watch watch(connection, call);
  return watch.Retry([&] {
    restart();
    Stream stream(connection, Lane::kControl, method);
    RETURN_IF_ERROR(stream.Send(Encode(request), watch.tick(), /*last=*/true));
    do {
      RETURN_IF_ERROR(stream.Receive(reply, watch.tick()));
      watch.Alive();
    } while (more(watch));
    return absl::OkStatus();
  });
}

}  // namespace shardkeep
