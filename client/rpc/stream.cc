// Each call has a completion queue of its own, which the waiting thread drives. So there is no
// background thread to hand messages to, and a read is always pending, so that a server's early
// error is seen even in the middle of sending.
#include "client/rpc/stream.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <array>
#include <chrono>
#include <future>

#include "client/rpc/retrier.h"
#include "common/status.h"
#include "common/text.h"
#include "transport/byte_buffer.h"
#include "transport/convert.h"
#include "transport/heartbeat.h"
#include "transport/tether.h"

namespace shardkeep::internal {
namespace {

constexpr std::chrono::milliseconds kCancelLimit(500);
constexpr std::chrono::milliseconds kAtOnce(500);
constexpr char kProxyHint[] = " (a proxy in between must not limit the size of a request's body)";

Tick Within(std::chrono::milliseconds limit) {
  return [deadline = std::chrono::steady_clock::now() + limit] {
    return std::chrono::steady_clock::now() < deadline ? absl::OkStatus()
                                                       : absl::DeadlineExceededError("");
  };
}

}  // namespace

// Knows when gRPC has released the last slice of the payloads that it was lent.
class Stream::Loans {
 public:
  void Track(Outbound& frame) {
    if (frame.payload.empty()) return;
    frame.owner = std::make_shared<std::array<std::shared_ptr<const void>, 2>>(
        std::array{std::move(frame.owner), token_});
  }

  // Nothing more is lent after this.
  bool AwaitReturn(std::chrono::milliseconds limit) {
    token_ = nullptr;
    return returned_.wait_for(limit) == std::future_status::ready;
  }

 private:
  const std::shared_ptr<std::promise<void>> promise_ = std::make_shared<std::promise<void>>();
  const std::future<void> returned_ = promise_->get_future();
  std::shared_ptr<const void> token_{nullptr,
                                     [promise = promise_](const void*) { promise->set_value(); }};
};

class Stream::Call {
 public:
  Call(CallMonitor& caller, Purpose purpose, Line given, std::string_view method,
       const std::string& server)
      : line(std::move(given)),
        monitor(&caller),
        purpose_(purpose),
        method_(fmt::format("/shardkeep.v1.{}", method)),
        server_(server) {
    if (const std::string& token = caller.connection().options().token; !token.empty()) {
      context.AddMetadata("authorization", "Bearer " + token);
    }
    context.AddMetadata(
        kHeartbeatHeader,
        std::to_string(absl::ToInt64Milliseconds(HeartbeatInterval(caller.timeout()))));
    if (!caller.party().empty()) context.AddMetadata(kPartyHeader, caller.party());
    stream = grpc::GenericStub(line.channel).PrepareCall(&context, method_, &queue_);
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
      Arrive(TakeInbound(buffer_));
    } else {
      stream->Finish(&status_, Begin(kFinish));
    }
    return true;
  }

  template <typename Done>
  absl::Status Await(const Tick& tick, const Done& done) {
    while (!done()) {
      RETURN_IF_ERROR(tick());
      Step(tick_interval);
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

  const Line line;
  CallMonitor* monitor;

 private:
  void Arrive(Inbound frame) {
    v1::Heartbeat heartbeat;
    if (!DecodeHeartbeat(frame, &heartbeat)) {
      arrived_ = std::move(frame);
      return;
    }
    stream->Read(&buffer_, Begin(kRead));
    if (monitor != nullptr) monitor->Hear(heartbeat, purpose_);
    if (writable && !pending[kWrite])
      stream->Write(ToByteBuffer(EncodeHeartbeat({})), Begin(kWrite));
  }

  absl::Status Translate(const grpc::Status& status) {
    // A server's own errors all have details. We cancel only what we no longer listen to, so a bare
    // CANCELLED is from a server that is shutting down or wants its stream back. The other two are
    // what gRPC makes of a proxy's RST_STREAM or HTTP error.
    const grpc::StatusCode given = status.error_code();
    const bool is_bare = status.error_details().empty();
    const bool was_reset = is_bare && (given == grpc::INTERNAL || given == grpc::UNKNOWN);
    const int code = was_reset || (is_bare && given == grpc::CANCELLED) ? grpc::UNAVAILABLE : given;
    if (code != grpc::UNAVAILABLE || !is_bare) answered = true;
    if (was_reset && monitor != nullptr && std::chrono::steady_clock::now() - began_ < kAtOnce) {
      monitor->NoteRefusal();
    }
    absl::Status ended = FromWire(
        {code, status.error_message() + (was_reset ? kProxyHint : ""), status.error_details()});
    return server_.empty() ? ended : Annotate(ended, "data server " + Printable(server_));
  }

  const Purpose purpose_;
  const std::string method_;
  const std::string server_;
  const std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  grpc::CompletionQueue queue_;
  grpc::ByteBuffer buffer_;
  grpc::Status status_;
  std::optional<Inbound> arrived_;

 public:
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
  std::array<bool, 3> pending{};
  absl::Duration tick_interval = kTick;
  bool writable = true;
  bool answered = false;
  std::optional<absl::Status> outcome;
};

Stream::Stream(CallMonitor& monitor, Purpose purpose, std::string_view method, std::string server)
    : connection_(monitor.connection()),
      purpose_(purpose),
      server_(std::move(server)),
      loans_(std::make_unique<Loans>()),
      call_(std::make_unique<Call>(monitor, purpose, connection_.Take(purpose, server_), method,
                                   server_)) {}

Stream::~Stream() {
  bool broken = call_->outcome && absl::IsUnavailable(*call_->outcome);
  if (call_->answered) connection_.SetReached();
  if (broken && purpose_ == Purpose::kData) connection_.NoteBroken(server_);
  if (!call_->outcome) call_->context.TryCancel();
  // gRPC holds a cancelled write until the peer has taken the bytes.
  const Line line = call_->line;
  const auto cut = [&] {
    line.tether->Cut();
    broken = true;
  };
  while (!call_->Drain(Within(kCancelLimit)).ok()) cut();
  call_ = nullptr;
  while (!loans_->AwaitReturn(kCancelLimit)) cut();
  connection_.Return(purpose_, server_, line, broken);
}

void Stream::ReportTo(CallMonitor* monitor) { call_->monitor = monitor; }

void Stream::SlowTicks(absl::Duration interval) { call_->tick_interval = interval; }

absl::Status Stream::Send(Outbound frame, const Tick& tick, bool last) {
  Call& call = *call_;
  RETURN_IF_ERROR(call.Await(tick, [&] { return !call.pending[Call::kWrite]; }));
  if (!call.writable || call.outcome) {
    RETURN_IF_ERROR(call.Drain(tick));
    return call.Failure();
  }
  loans_->Track(frame);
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
                 const CallOptions& call, absl::FunctionRef<bool(CallMonitor&)> more,
                 absl::FunctionRef<void()> restart) {
  CallMonitor monitor(connection, call);
  return Retrier(monitor).Run([&] {
    restart();
    Stream stream(monitor, Purpose::kControl, method);
    RETURN_IF_ERROR(stream.Send(Encode(request), monitor.tick(), /*last=*/true));
    do {
      RETURN_IF_ERROR(stream.Receive(reply, monitor.tick()));
      monitor.Alive();
    } while (more(monitor));
    return absl::OkStatus();
  });
}

}  // namespace shardkeep::internal
