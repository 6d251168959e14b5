// Pumps one call of the direct channel through its handler.
//
// The data lane has a thread for each of its places. So an admitted call keeps a thread, and waits
// on its socket there; the kernel's buffers keep the network and the disk working at once. Until
// then the call has no thread and is not read from. Heartbeats come from the lane's ticker
// throughout.
#pragma once

#include <atomic>
#include <memory>

#include "server/rpc/lobby.h"
#include "server/rpc/serving.h"

namespace shardkeep::server {

class DirectCall final : public Lane::Occupant, private Inflow {
 public:
  // What all direct calls share. It outlives them.
  struct Venue {
    const Serving& serving;
    const Methods& methods;
    Lane& lane;
    Lobby& lobby;
    // How long a client may send nothing in the middle of a frame.
    absl::Duration stall_limit;
  };

  // The call owns itself, and holds `keep`, until it has returned its line to the lobby.
  static void Begin(const Venue& venue, const std::shared_ptr<DirectLine>& line,
                    const v1::DirectCall& asked, std::shared_ptr<const void> keep);

  DirectCall(const Venue& venue, const Method& method, Caller caller,
             std::shared_ptr<DirectLine> line, std::shared_ptr<const void> keep);

  void Admit() override;
  void EvictIfIdleFor(absl::Duration limit) override;
  void BeatIfDue(absl::Time now) override;

 private:
  size_t remaining() const override { return line_->payload_bytes(); }
  absl::StatusOr<size_t> ReceiveSome(MutableBytes out) override;

  void Schedule();
  void Run();
  absl::Status Converse();
  absl::Status Deliver(Handler& handler);
  absl::Status Reply(const Outbound& reply);
  absl::Status Await(int16_t event);
  void NoteMessage();

  const std::shared_ptr<const void> keep_;
  const Venue& venue_;
  const Method& method_;
  const Caller caller_;
  const std::shared_ptr<DirectLine> line_;
  // Held for each use of the line, and so for the whole of a reply. The ticker only ever tries it.
  Mutex line_mu_;

  // These belong to whoever holds the lane's lock.
  std::shared_ptr<DirectCall> self_;  // Until it is scheduled.
  Pulse pulse_;

  std::atomic<bool> admitted_ = false;
  // How long the client has kept us waiting since the last whole message.
  absl::Duration waited_;
  // The present less that time, while we wait.
  std::atomic<int64_t> idle_since_ns_ = INT64_MAX;
  bool reply_cut_short_ = false;
};

}  // namespace shardkeep::server
