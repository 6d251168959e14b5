// Sends one thread's frames as packs, one after another.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/rpc/piece_stream.h"
#include "common/codec.h"
#include "shardkeep/v1/data.pb.h"
#include "transport/same_host.h"

namespace shardkeep::internal {

// Where a piece went.
struct Placement {
  uint32_t slot = 0;
  // Set once the pack is durable, unless the piece was a delta that the server refused.
  std::shared_ptr<const std::string> pack_id = {};
};

// Up to kPieceBytes of pieces.
struct PieceFrame {
  void Add(const PieceForm& form, Bytes bytes, Placement& placement);
  // The piece that was added last is a delta from `base`.
  void MarkDelta(size_t length_bytes, const v1::PieceRead& base, bool compress);

  v1::WriteRequest request;
  std::vector<Bytes> payload;
  // Holds the parts of the payload that are not the caller's memory.
  std::shared_ptr<std::byte[]> buffer;
  // One for each piece.
  std::vector<Placement*> placements;
};

// It starts a pack while the server is still making the last one durable.
class PackSender {
 public:
  // Setting up a window of shared memory pays only for more than a frame or two.
  PackSender(CallMonitor& monitor, DataServer server, const v1::WriteTicket& ticket,
             const Tick& tick, bool wants_window)
      : monitor_(monitor),
        server_(std::move(server)),
        ticket_(ticket),
        tick_(tick),
        wants_window_(wants_window) {}

  // Whether the next frame may hold deltas. A frame must follow.
  absl::StatusOr<bool> TakesDeltas();
  absl::Status Send(PieceFrame frame);
  // Makes all that was sent durable.
  absl::Status Finish();

 private:
  struct Pack {
    std::unique_ptr<PieceStream> stream;
    std::optional<Window> window;
    size_t frames = 0;
    std::vector<Placement*> placements;
    int64_t room_bytes = 0;
    bool takes_deltas = false;
  };

  absl::Status Open();
  absl::Status SendThroughWindow(PieceFrame& frame);
  absl::Status Seal();
  // Takes the server's answers about `sealing_`: all of them, or those that are here.
  absl::Status Collect(bool wait);

  CallMonitor& monitor_;
  const DataServer server_;
  const v1::WriteTicket& ticket_;
  const Tick& tick_;
  const bool wants_window_;
  std::unique_ptr<Pack> open_;
  std::unique_ptr<Pack> sealing_;
};

}  // namespace shardkeep::internal
