// Sends the pieces of a save, and remembers where they went.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "client/rpc/call_monitor.h"
#include "client/save/held_state.h"
#include "client/save/pack_sender.h"

namespace shardkeep::v1 {
class AssignmentPage;
class SaveRequest;
}  // namespace shardkeep::v1

namespace shardkeep::internal {

// One for the whole of a save, so that a retry sends nothing that is already durable.
class Upload {
 public:
  Upload(const HeldState& state, CallMonitor& monitor, bool compress)
      : state_(state), monitor_(monitor), compress_(compress) {}

  // Does what the assignment says, on other threads, while this one runs `supervise` every tick.
  absl::Status Fulfil(const v1::AssignmentPage& assignment,
                      absl::FunctionRef<absl::Status()> supervise);

  // The pages of the answer to the assignment just fulfilled.
  absl::Status Report(const v1::AssignmentPage& assignment,
                      absl::FunctionRef<absl::Status(const v1::SaveRequest&)> send) const;

  int64_t sent_bytes() const { return sent_bytes_; }
  int64_t ReusedBytes() const;

 private:
  struct Piece {
    uint32_t shard = 0;
    uint32_t index = 0;
    uint32_t length_bytes = 0;
    // What the server has for this piece already, if anything. Borrowed from the assignment.
    std::string_view known_digest = {};
    Digest digest = {};
    bool reused = false;
    Placement placement = {};
  };

  // Returns the pieces still to be dealt with, grouped into frames.
  absl::StatusOr<std::vector<std::vector<Piece*>>> Prepare(const v1::AssignmentPage& assignment);
  absl::Status SendFrame(std::span<Piece* const> pieces, PackSender& sender);
  absl::Status DigestReplicas(const v1::AssignmentPage& assignment, const Tick& tick);

  const HeldState& state_;
  CallMonitor& monitor_;
  const bool compress_;
  int64_t piece_bytes_ = 0;
  absl::flat_hash_map<uint32_t, std::vector<Piece>> pieces_;  // By shard.
  std::vector<Digest> replica_digests_;
  std::atomic<int64_t> sent_bytes_ = 0;
};

}  // namespace shardkeep::internal
