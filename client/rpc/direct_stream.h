// One call on the direct channel.
//
// The calling thread does all the work, and the kernel copies whatever is sent before Send returns.
// Whenever it waits it also reads, so a server's early error is seen even in the middle of sending.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "client/rpc/direct_lines.h"
#include "client/rpc/piece_stream.h"

namespace shardkeep::internal {

class DirectStream final : public PieceStream, private Inflow {
 public:
  DirectStream(CallMonitor& monitor, std::string_view method, std::string server,
               DirectLines::Lent lent);
  ~DirectStream() override;

  absl::Status Send(Outbound frame, const Tick& tick, bool last) override;
  absl::StatusOr<Inbound> Receive(const Tick& tick) override;
  absl::StatusOr<std::optional<Inbound>> TryReceive() override;
  void Done() override { is_done_ = true; }
  bool is_direct() const override { return true; }

 private:
  // A message that has a payload is always the last to have arrived.
  size_t remaining() const override { return arrived_.empty() ? line().payload_bytes() : 0; }
  absl::StatusOr<size_t> ReceiveSome(MutableBytes out) override;

  DirectLine& line() const { return *lent_.line; }
  bool CanTakeFrames() const;
  // Takes the frames that are here.
  void Listen();
  void Take(DirectFrame frame);
  // Waits up to one tick for the socket.
  absl::Status Await(int16_t events, const Tick& tick);
  absl::Status AwaitBytes(const Tick& tick);
  // Ends the call, unless it has ended already, and gives its error.
  absl::Status Fail(const absl::Status& why);

  CallMonitor& monitor_;
  const std::string server_;
  const absl::Duration longest_silence_;
  DirectLines::Lent lent_;
  std::deque<std::string> arrived_;  // The heads of messages.
  const Tick* payload_tick_ = nullptr;
  absl::Duration silence_;  // The time spent waiting since the socket was last ready.
  int64_t replies_ = 0;
  bool sent_end_ = false;
  bool was_ended_ = false;  // By the server, and not by a broken connection.
  bool is_done_ = false;
  std::optional<absl::Status> outcome_;
};

}  // namespace shardkeep::internal
