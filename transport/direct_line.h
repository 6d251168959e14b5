// A connection of the direct channel, which carries the same messages as gRPC's Write and Read.
//
// gRPC takes in a whole message before it hands it over, so every byte is copied once more, and it
// cannot send from a file. Here a frame's fields come first and its payload follows raw, so the
// receiver can choose where the payload goes. docs/protocol.md gives the bytes.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "transport/socket.h"

namespace shardkeep {

// A client's first bytes, before any TLS. The first of them begins neither HTTP/2 nor TLS, so the
// channel can share gRPC's port. A proxy that expects either of those refuses them at once.
inline constexpr std::string_view kDirectPreface = "Shardkeep direct 1\r\n\r\n\r\n";

enum class FrameKind : char {
  kWelcome = 'W',
  kCall = 'C',
  kMessage = 'M',
  kHeartbeat = 'H',
  kEnd = 'E',
};

struct DirectFrame {
  FrameKind kind;
  std::string head;
};

// As Socket, it never waits by itself, and a malformed frame ends the connection.
class DirectLine {
 public:
  // Returns once the socket may take more bytes, or with the reason to give up.
  using AwaitRoom = absl::FunctionRef<absl::Status()>;

  DirectLine(OwnedFd connection, TlsSession tls) : socket_(std::move(connection), std::move(tls)) {}

  Socket& socket() { return socket_; }

  // Gives nothing until the next frame's head is all here. A head over the limit is refused unread.
  absl::StatusOr<std::optional<DirectFrame>> TryReceive(size_t max_head_bytes);
  // Whether a frame has begun to arrive, and its head or its payload is not all taken.
  bool is_inside_frame() const { return !arriving_.empty() || payload_bytes_ > 0; }
  // What is left of that frame's payload. It must be taken before the next frame is.
  size_t payload_bytes() const { return payload_bytes_; }
  absl::StatusOr<size_t> TryReceivePayload(MutableBytes out);

  // A frame with no payload. It leaves when the socket is flushed.
  absl::Status Post(FrameKind kind, std::string_view head = {});
  // All of it has left, and none is borrowed, when this returns.
  absl::Status Send(const Outbound& message, AwaitRoom await_room);
  absl::Status Flush(AwaitRoom await_room);

 private:
  // Returns whether `arriving_` now has that many bytes.
  absl::StatusOr<bool> Gather(size_t bytes);
  absl::Status Post(FrameKind kind, std::string_view head, size_t payload_bytes);
  absl::Status SendPart(Bytes bytes, bool more, AwaitRoom await_room);
  absl::Status SendPart(FileRange range, AwaitRoom await_room);

  Socket socket_;
  std::string arriving_;  // The start of the next frame.
  size_t payload_bytes_ = 0;
};

}  // namespace shardkeep
