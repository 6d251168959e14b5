// A call that moves pieces, whichever way it travels.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "client/rpc/call_monitor.h"
#include "transport/frame.h"

namespace shardkeep::internal {

// Use it from one thread at a time. When a call has ended, every method returns its error; a broken
// connection is UNAVAILABLE. Destroying it cancels the call, and no payload is borrowed after that.
class PieceStream {
 public:
  virtual ~PieceStream() = default;

  // The payload is borrowed until the stream is destroyed. `last` tells the server that no more
  // messages follow.
  virtual absl::Status Send(Outbound frame, const Tick& tick, bool last) = 0;

  // The end of the call is an error here, even if its status is OK. `tick` must live until the
  // payload has been taken.
  virtual absl::StatusOr<Inbound> Receive(const Tick& tick) = 0;
  absl::Status Receive(google::protobuf::MessageLite* message, const Tick& tick);
  // The same, without waiting, for a message that has no payload.
  virtual absl::StatusOr<std::optional<Inbound>> TryReceive() = 0;

  // Says that every reply has been received, so that the connection can carry another call.
  virtual void Done() {}
  // Whether unanswered requests wait in the kernel, where they hold no replies in memory.
  virtual bool is_direct() const { return false; }
};

// Where pieces go to or come from.
struct DataServer {
  // As Connection::Take has it.
  std::string address;
  // The plan offered the direct channel.
  bool direct = false;
};

// Over the direct channel if that connects within a second, and otherwise over gRPC. `method` is
// such as "DataService/Read". It fails only if `tick` does.
absl::StatusOr<std::unique_ptr<PieceStream>> OpenPieceStream(CallMonitor& monitor,
                                                             std::string_view method,
                                                             const DataServer& server,
                                                             const Tick& tick);

}  // namespace shardkeep::internal
