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
#include "common/delta.h"

namespace shardkeep::v1 {
class AssignmentPage;
class SaveRequest;
}  // namespace shardkeep::v1

namespace shardkeep::internal {

// One for the whole of a save, so that a retry sends nothing that is already durable.
class Upload {
 public:
  // With `kept` it sends deltas from those pieces, and leaves its own there when it is destroyed.
  Upload(const HeldState& state, CallMonitor& monitor, bool compress, KeptPieces* kept = nullptr)
      : state_(state), monitor_(monitor), compress_(compress), kept_(kept) {}
  ~Upload() { StowCopies(); }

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
    // Where the server has it, if it may be the base of a delta. Borrowed likewise.
    const v1::PieceRead* known_place = nullptr;
    Digest digest = {};
    bool reused = false;
    Placement placement = {};
    // A delta save's copy: of the known piece until this one has been hashed, and then of this one.
    KeptPieces::node_type copy = {};
  };
  using Frames = std::vector<std::vector<Piece*>>;

  // Returns the pieces still to be dealt with.
  absl::StatusOr<std::vector<Piece*>> Prepare(const v1::AssignmentPage& assignment);
  static Frames Group(std::span<Piece* const> pieces);
  absl::Status SendAll(std::span<Piece* const> pieces, const v1::AssignmentPage& assignment,
                       bool digests_replicas, absl::FunctionRef<absl::Status()> supervise);
  absl::Status SendFrame(std::span<Piece* const> pieces, PackSender& sender);
  // How to send a changed piece. Unless that is plain, it uses `room`, of the piece's size.
  absl::StatusOr<Shortest> EncodeChanged(Piece& piece, Bytes bytes, MutableBytes room,
                                         PackSender& sender);
  // Gives each piece the copy that it can use, and frees the others before any new one is made.
  void DealCopies();
  void UpdateCopy(Piece& piece, Bytes bytes);
  void StowCopies();
  absl::Status DigestReplicas(const v1::AssignmentPage& assignment, const Tick& tick);

  const HeldState& state_;
  CallMonitor& monitor_;
  const bool compress_;
  KeptPieces* const kept_;
  int64_t piece_bytes_ = 0;
  absl::flat_hash_map<uint32_t, std::vector<Piece>> pieces_;  // By shard.
  std::vector<Digest> replica_digests_;
  std::atomic<int64_t> sent_bytes_ = 0;
};

}  // namespace shardkeep::internal
