// Passing descriptors from a server to a client on its host, beside a gRPC call.
//
// The client listens on an abstract socket with a random name, which only its own host and network
// namespace can reach, and names it in an authorised call. The server connects, checks that the
// listener is the user that the call says, and sends a descriptor with the call's secret. Other
// users of the host can see the name, but can neither receive the descriptor nor pass off one of
// theirs.
#pragma once

#include <optional>
#include <string>

#include "common/bytes.h"
#include "common/owned_fd.h"

namespace shardkeep {

namespace v1 {
class Mailbox;
}

// The client's end. Nothing here fails: without a descriptor, the bytes go over gRPC.
class Mailbox {
 public:
  Mailbox();

  void Describe(v1::Mailbox* out) const;
  // Never waits, so call it after the server has answered. Not open if nothing came.
  OwnedFd Collect() const;

 private:
  const std::string name_;
  const std::string secret_;
  const OwnedFd listener_;
};

// The server's end. Never waits. False if the mailbox is not on this host.
bool Post(const v1::Mailbox& mailbox, int descriptor);

// Memory that two processes share. Its size is sealed, so neither can make the other fault.
class Window {
 public:
  // Makes one and posts it.
  static std::optional<Window> Offer(const v1::Mailbox& mailbox, size_t size_bytes);
  static std::optional<Window> Accept(const Mailbox& mailbox, size_t size_bytes);

  MutableBytes bytes() const { return {memory_.get(), size_bytes_}; }

 private:
  static std::optional<Window> Map(const OwnedFd& file, size_t size_bytes);

  std::shared_ptr<std::byte> memory_;
  size_t size_bytes_ = 0;
};

}  // namespace shardkeep
