// One Read stream's requests: what it claims, how far ahead it asks, and when it gives up its
// place.
#pragma once

#include <cstdint>
#include <deque>
#include <string_view>

#include "client/load/batch_queue.h"
#include "client/rpc/piece_stream.h"

namespace shardkeep::internal {

class ReadTurn {
 public:
  struct Terms {
    std::string_view project;
    size_t server = 0;
    int threads = 1;
    // As in v1::ReadRequest.
    bool unchecked = false;
  };

  ReadTurn(BatchQueue& queue, const Terms& terms) : queue_(queue), terms_(terms) {}

  // Claims more batches, unless the turn is ending. Returns whether any are still to be received.
  bool TopUp();
  // Sends as many requests as may be unanswered.
  absl::Status Ask(PieceStream& stream, const Tick& tick);
  // The batch that the next reply is to.
  const Batch& next() const { return *claimed_.front(); }
  void NoteReply(bool others_waiting);

 private:
  void ListUpcoming(v1::ReadRequest& request);

  BatchQueue& queue_;
  const Terms terms_;
  // In the order of their requests. The first so many have been asked for, or listed as upcoming.
  std::deque<const Batch*> claimed_;
  size_t asked_ = 0;
  size_t listed_ = 0;
  int64_t claimed_bytes_ = 0;
  int claimed_packs_ = 0;
  int replies_ = 0;
  bool is_ending_ = false;
};

}  // namespace shardkeep::internal
