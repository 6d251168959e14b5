#include "transport/direct_line.h"

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"

namespace shardkeep {
namespace {

// The kind in one byte, the length of the head in three, and that of the payload in four.
constexpr size_t kPrefixBytes = 8;
// A head's buffer grows as its bytes arrive, and not by what its prefix claims.
constexpr size_t kGatheredAtOnceBytes = 64 * kKiB;

// The kernel lays a payload right behind its head, at the start of a page, and a large tensor
// begins 64 bytes into one. AMD's Zen 3 copies five times as slowly when the target lies 1 to 31
// bytes further into its page than the source. So a large payload is made to begin on a cache line.
std::string PaddedHead(const Outbound& message) {
  constexpr size_t kLineBytes = 64;
  if (message.payload.empty() || message.PayloadBytes() < 64 * kKiB) return message.head;
  const size_t least_bytes =
      kPrefixBytes + message.head.size() + FieldHead(kPayloadField, 0).size();
  const std::string filler(-least_bytes % kLineBytes, '\0');
  return message.head + FieldHead(kPayloadField, filler.size()) + filler;
}

bool IsKnown(FrameKind kind) {
  return kind == FrameKind::kWelcome || kind == FrameKind::kCall || kind == FrameKind::kMessage ||
         kind == FrameKind::kHeartbeat || kind == FrameKind::kEnd;
}

}  // namespace

absl::StatusOr<bool> DirectLine::Gather(size_t bytes) {
  for (size_t had = arriving_.size(); had < bytes; had = arriving_.size()) {
    arriving_.resize(std::min(bytes, had + kGatheredAtOnceBytes));
    const absl::StatusOr<size_t> got = socket_.Receive(AsMutableBytes(arriving_).subspan(had));
    arriving_.resize(had + got.value_or(0));
    RETURN_IF_ERROR(got.status());
    if (*got == 0) return false;
  }
  return true;
}

absl::StatusOr<std::optional<DirectFrame>> DirectLine::TryReceive(size_t max_head_bytes) {
  if (payload_bytes_ > 0) return absl::UnavailableError("a frame has a payload that it should not");
  ASSIGN_OR_RETURN(const bool has_prefix, Gather(kPrefixBytes));
  if (!has_prefix) return std::nullopt;
  const std::string_view prefix = arriving_;
  const auto kind = static_cast<FrameKind>(prefix[0]);
  const size_t head_bytes = FromBigEndian(prefix.substr(1, 3));
  const size_t payload_bytes = FromBigEndian(prefix.substr(4, 4));
  if (!IsKnown(kind) || head_bytes > max_head_bytes ||
      payload_bytes > (kind == FrameKind::kMessage ? kMaxMessageBytes : size_t{0})) {
    return absl::UnavailableError("a frame is malformed or too long");
  }
  ASSIGN_OR_RETURN(const bool has_head, Gather(kPrefixBytes + head_bytes));
  if (!has_head) return std::nullopt;
  payload_bytes_ = payload_bytes;
  return DirectFrame{kind, std::exchange(arriving_, {}).substr(kPrefixBytes)};
}

absl::StatusOr<size_t> DirectLine::TryReceivePayload(MutableBytes out) {
  CHECK(!out.empty() && out.size() <= payload_bytes_);
  ASSIGN_OR_RETURN(const size_t got, socket_.Receive(out));
  payload_bytes_ -= got;
  return got;
}

absl::Status DirectLine::Post(FrameKind kind, std::string_view head) { return Post(kind, head, 0); }

absl::Status DirectLine::Post(FrameKind kind, std::string_view head, size_t payload_bytes) {
  CHECK(std::max(head.size(), payload_bytes) <= kMaxMessageBytes);
  std::string bytes = BigEndian(uint64_t{head.size()} << 32 | payload_bytes);
  bytes[0] = static_cast<char>(kind);
  return socket_.Post(AsBytes(bytes.append(head)));
}

absl::Status DirectLine::Send(const Outbound& message, AwaitRoom await_room) {
  RETURN_IF_ERROR(Post(FrameKind::kMessage, PaddedHead(message), message.PayloadBytes()));
  auto file = message.files.begin();
  for (size_t i = 0;; ++i) {
    for (; file != message.files.end() && file->position == i; ++file) {
      RETURN_IF_ERROR(SendPart(*file, await_room));
    }
    if (i == message.payload.size()) return Flush(await_room);
    RETURN_IF_ERROR(SendPart(message.payload[i], i + 1 < message.payload.size(), await_room));
  }
}

absl::Status DirectLine::SendPart(Bytes bytes, bool more, AwaitRoom await_room) {
  while (!bytes.empty()) {
    ASSIGN_OR_RETURN(const size_t sent, socket_.Send(bytes, more));
    if (sent == 0) RETURN_IF_ERROR(await_room());
    bytes = bytes.subspan(sent);
  }
  return absl::OkStatus();
}

absl::Status DirectLine::SendPart(FileRange range, AwaitRoom await_room) {
  while (range.length_bytes > 0) {
    ASSIGN_OR_RETURN(const size_t sent, socket_.Send(range));
    if (sent == 0) RETURN_IF_ERROR(await_room());
    range.offset_bytes += static_cast<int64_t>(sent);
    range.length_bytes -= sent;
  }
  return absl::OkStatus();
}

absl::Status DirectLine::Flush(AwaitRoom await_room) {
  for (;;) {
    ASSIGN_OR_RETURN(const bool flushed, socket_.Flush());
    if (flushed) return absl::OkStatus();
    RETURN_IF_ERROR(await_room());
  }
}

}  // namespace shardkeep
