// One gRPC call of any shape, with waits that can be interrupted.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "client/rpc/call_monitor.h"
#include "client/rpc/connection.h"
#include "client/rpc/piece_stream.h"

namespace shardkeep::internal {

// After a tick's error the call is still open.
class Stream final : public PieceStream {
 public:
  // `method` is such as "DataService/Read". `server` is as Connection::Take has it.
  Stream(CallMonitor& monitor, Purpose purpose, std::string_view method, std::string server = "");
  // Cancels the call if it is still open. gRPC has let go of every payload when this returns, even
  // if that takes breaking the connection to a frozen server.
  ~Stream() override;

  // Heartbeats go to the constructor's monitor. A stream that outlives it needs another, or null.
  void ReportTo(CallMonitor* monitor);

  // For a wait that lasts hours, beside a thousand others: asks the tick only this often.
  void SlowTicks(absl::Duration interval);

  // Waits for the previous message to leave, and then starts this one on its way.
  absl::Status Send(Outbound frame, const Tick& tick, bool last) override;
  absl::Status Send(Outbound frame, const Tick& tick) {
    return Send(std::move(frame), tick, false);
  }

  using PieceStream::Receive;
  absl::StatusOr<Inbound> Receive(const Tick& tick) override;
  absl::StatusOr<std::optional<Inbound>> TryReceive() override;

  // Says that no more messages follow, and waits for the call to end. Drops what still arrives.
  absl::Status Finish(const Tick& tick);

  // Sends a last message, and gives the server a moment to take it in.
  void Farewell(const google::protobuf::MessageLite& message);

 private:
  class Call;
  class Loans;

  Connection& connection_;
  const Purpose purpose_;
  const std::string server_;
  const std::unique_ptr<Loans> loans_;
  std::unique_ptr<Call> call_;
};

// Makes a call of one request, with retries. Each reply is parsed into `reply`, until `more` says
// that it was the last; `restart` runs before each attempt.
absl::Status Ask(
    Connection& connection, std::string_view method, const google::protobuf::MessageLite& request,
    google::protobuf::MessageLite* reply, const CallOptions& call,
    absl::FunctionRef<bool(CallMonitor&)> more = [](CallMonitor&) { return false; },
    absl::FunctionRef<void()> restart = [] {});

}  // namespace shardkeep::internal
