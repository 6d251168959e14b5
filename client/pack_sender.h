// Sends one thread's frames as packs, one after another.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/stream.h"
#include "common/codec.h"
#include "proto/same_host.h"
#include "shardkeep/v1/data.pb.h"

namespace shardkeep {

// Where a piece went.
struct Placement {
  uint32_t slot = 0;
  // Set once the pack is durable.
  std::shared_ptr<const std::string> pack_id = {};
};

// Up to kPieceBytes of pieces.
struct PieceFrame {
  void Add(const PieceForm& form, Bytes bytes, Placement& placement);

  v1::WriteRequest request;
  std::vector<Bytes> payload;
  // Holds the parts of the payload that are not the caller's memory.
  std::shared_ptr<std::byte[]> buffer;
  // One for each piece.
  std::vector<Placement*> placements;
};

class PackSender {
 public:
  // Setting up a window of shared memory pays only for more than a frame or two.
  PackSender(Connection& connection, const v1::WriteTicket& ticket, const Tick& tick,
             bool wants_window)
      : connection_(connection), ticket_(ticket), tick_(tick), wants_window_(wants_window) {}

  absl::Status Send(PieceFrame frame);
  // Makes all that was sent durable.
  absl::Status Seal();

 private:
  absl::Status Open();
  absl::Status SendThroughWindow(PieceFrame& frame);

  Connection& connection_;
  const v1::WriteTicket& ticket_;
  const Tick& tick_;
  const bool wants_window_;
  std::optional<Stream> stream_;
  std::optional<Window> window_;
  size_t frames_ = 0;  // Of this pack.
  std::vector<Placement*> unsealed_;
  int64_t unsealed_bytes_ = 0;
};

}  // namespace shardkeep
