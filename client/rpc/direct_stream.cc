#include "client/rpc/direct_stream.h"

#include <poll.h>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "shardkeep/v1/data.pb.h"
#include "transport/convert.h"
#include "transport/heartbeat.h"

namespace shardkeep::internal {
namespace {

// More than any caller leaves unanswered.
constexpr size_t kMaxArrived = 16;

}  // namespace

DirectStream::DirectStream(CallMonitor& monitor, std::string_view method, std::string server,
                           DirectLines::Lent lent)
    : monitor_(monitor),
      server_(std::move(server)),
      longest_silence_(Connection::LongestSilence(server_)),
      lent_(std::move(lent)) {
  v1::DirectCall call;
  call.mutable_method()->assign(method);
  const std::string& token = monitor.connection().options().token;
  if (!token.empty()) call.set_authorization("Bearer " + token);
  call.set_party(monitor.party());
  const absl::Duration beat = std::min(HeartbeatInterval(monitor.timeout()), longest_silence_ / 3);
  call.set_heartbeat_ms(std::max<int64_t>(1, absl::ToInt64Milliseconds(beat)));
  absl::Status begun = line().Post(FrameKind::kCall, call.SerializeAsString());
  if (begun.ok()) begun = line().socket().Flush().status();
  if (!begun.ok()) Fail(begun).IgnoreError();
}

DirectStream::~DirectStream() {
  if (outcome_ && absl::IsUnavailable(*outcome_)) monitor_.connection().NoteBroken(server_);
  // A first reply needs next to no bytes to pass, but a second follows a whole payload.
  DirectLines& lines = monitor_.connection().direct_lines();
  if (is_done_ || replies_ > 1) {
    lines.NoteSuccess(server_);
  } else if (outcome_ && !was_ended_) {
    lines.NoteFailure(server_);
  }
  const bool is_sound = is_done_ && !lent_.owes_end && (!outcome_ || outcome_->ok()) &&
                        (sent_end_ || line().Post(FrameKind::kEnd).ok()) &&
                        line().socket().Flush().value_or(false);
  // Closing is not enough: a forked child may have the socket too.
  if (!is_sound) {
    line().socket().Cut();
    return;
  }
  lent_.owes_end = !outcome_;
  lines.Return(server_, std::move(lent_));
}

absl::Status DirectStream::Fail(const absl::Status& why) {
  if (!outcome_)
    outcome_ = server_.empty() ? why : Annotate(why, "data server " + Printable(server_));
  return outcome_->ok() ? absl::InternalError("the server ended the call early") : *outcome_;
}

bool DirectStream::CanTakeFrames() const {
  return !outcome_ && line().payload_bytes() == 0 && arrived_.size() < kMaxArrived;
}

void DirectStream::Listen() {
  while (CanTakeFrames()) {
    absl::StatusOr<std::optional<DirectFrame>> frame = line().TryReceive(kMaxMessageBytes);
    if (!frame.ok()) return Fail(frame.status()).IgnoreError();
    if (!frame->has_value()) return;
    Take(**std::move(frame));
  }
}

void DirectStream::Take(DirectFrame frame) {
  silence_ = absl::ZeroDuration();
  v1::Heartbeat heartbeat;
  if (frame.kind == FrameKind::kHeartbeat && heartbeat.ParseFromString(frame.head)) {
    monitor_.Hear(heartbeat, Purpose::kData);
  } else if (frame.kind == FrameKind::kEnd && !lent_.owes_end) {
    was_ended_ = true;
    Fail(FromDetails(frame.head)).IgnoreError();
  } else if (frame.kind == FrameKind::kEnd && frame.head.empty()) {
    lent_.owes_end = false;
  } else if (frame.kind == FrameKind::kMessage && !lent_.owes_end) {
    ++replies_;
    arrived_.push_back(std::move(frame.head));
  } else {
    Fail(absl::UnavailableError("a frame is out of place")).IgnoreError();
  }
}

absl::Status DirectStream::Await(int16_t events, const Tick& tick) {
  RETURN_IF_ERROR(tick());
  pollfd waiting{line().socket().descriptor(), events};
  const int ready = poll(&waiting, 1, static_cast<int>(absl::ToInt64Milliseconds(kTick)));
  if (ready > 0) silence_ = absl::ZeroDuration();
  if (ready == 0) silence_ += kTick;
  if (silence_ < longest_silence_) return absl::OkStatus();
  return Fail(Error(absl::StatusCode::kUnavailable, "the server has been silent for {}",
                    absl::FormatDuration(longest_silence_)));
}

// If sending fails, what there is to read says why.
absl::Status DirectStream::AwaitBytes(const Tick& tick) {
  return Await(line().socket().Flush().value_or(true) ? POLLIN : POLLIN | POLLOUT, tick);
}

absl::Status DirectStream::Send(Outbound frame, const Tick& tick, bool last) {
  if (outcome_) return Fail(*outcome_);
  absl::Status waited;
  const auto await_room = [&] {
    Listen();
    return waited = outcome_ ? Fail(*outcome_)
                             : Await(CanTakeFrames() ? POLLIN | POLLOUT : POLLOUT, tick);
  };
  // A request with no payload is only queued. The server may be sending a reply that we must take
  // before it reads again.
  absl::Status sent = frame.payload.empty() ? line().Post(FrameKind::kMessage, frame.head)
                                            : line().Send(frame, await_room);
  if (sent.ok() && last) sent = line().Post(FrameKind::kEnd);
  if (sent.ok()) sent = last ? line().Flush(await_room) : line().socket().Flush().status();
  sent_end_ = last;
  if (sent.ok() || !waited.ok()) return sent;
  Listen();
  return Fail(sent);
}

absl::StatusOr<std::optional<Inbound>> DirectStream::TryReceive() {
  if (arrived_.empty()) {
    if (line().payload_bytes() > 0) return Fail(absl::UnavailableError("a payload is too long"));
    Listen();
  }
  if (arrived_.empty() && outcome_) return Fail(*outcome_);
  if (arrived_.empty()) return std::nullopt;
  const auto head = std::make_shared<const std::string>(std::move(arrived_.front()));
  arrived_.pop_front();
  return Inbound{{AsBytes(*head)}, head, this};
}

absl::StatusOr<Inbound> DirectStream::Receive(const Tick& tick) {
  payload_tick_ = &tick;
  for (;;) {
    ASSIGN_OR_RETURN(std::optional<Inbound> message, TryReceive());
    if (message) return *std::move(message);
    RETURN_IF_ERROR(AwaitBytes(tick));
  }
}

absl::StatusOr<size_t> DirectStream::ReceiveSome(MutableBytes out) {
  for (;;) {
    const absl::StatusOr<size_t> got = line().TryReceivePayload(out);
    if (!got.ok()) return Fail(got.status());
    if (*got > 0) return *got;
    RETURN_IF_ERROR(AwaitBytes(*payload_tick_));
  }
}

}  // namespace shardkeep::internal
