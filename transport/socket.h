// A TCP connection, with or without TLS, whose operations never wait for the peer.
#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "absl/status/statusor.h"
#include "common/bytes.h"
#include "common/owned_fd.h"
#include "transport/frame.h"
#include "transport/tls.h"

namespace shardkeep {

// Use it from one thread at a time, except where noted. A count of 0 means that the caller must
// poll the descriptor and try again. Every failure is UNAVAILABLE, and ends the connection.
class Socket {
 public:
  // `connection` is non-blocking. `tls` may be null.
  Socket(OwnedFd connection, TlsSession tls);
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;

  int descriptor() const { return connection_.number(); }

  // Returns whether TLS is set up, as it is from the start if there is none. Flush after each call.
  absl::StatusOr<bool> Handshake();

  absl::StatusOr<size_t> Receive(MutableBytes out);

  // Copies a few bytes, to be sent before any others.
  absl::Status Post(Bytes bytes);
  // Returns whether all that was posted has left.
  absl::StatusOr<bool> Flush();

  // Both return how many bytes they took, and borrow none. Flush after the last. `more` holds back
  // a packet that is not full.
  absl::StatusOr<size_t> Send(Bytes bytes, bool more);
  // What cannot be read is sent as zeros, which fail the receiver's digest. The thread must block
  // SIGPIPE.
  absl::StatusOr<size_t> Send(const FileRange& range);

  // Frees the buffers that a quiet connection has no use for.
  void Rest();
  // From any thread. The peer sees the end, and so does whoever is polling.
  void Cut() const;

 private:
  absl::StatusOr<bool> Flush(bool more);
  absl::StatusOr<size_t> ReceiveRaw(MutableBytes out) const;
  absl::StatusOr<size_t> SendRaw(Bytes bytes, bool more) const;

  const OwnedFd connection_;
  std::string outbox_;  // As it goes on the wire.
  size_t flushed_bytes_ = 0;
  // So that headers and tiny pieces do not each cost a system call. TLS has its own.
  std::array<std::byte, 4096> inbox_{};
  Bytes unread_;
  const TlsSession tls_;
};

}  // namespace shardkeep
