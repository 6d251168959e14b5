#include "client/rpc/piece_stream.h"

#include "client/rpc/direct_stream.h"
#include "client/rpc/stream.h"
#include "common/status.h"

namespace shardkeep::internal {

absl::Status PieceStream::Receive(google::protobuf::MessageLite* message, const Tick& tick) {
  ASSIGN_OR_RETURN(const Inbound frame, Receive(tick));
  return Decode(frame, message).status();
}

absl::StatusOr<std::unique_ptr<PieceStream>> OpenPieceStream(CallMonitor& monitor,
                                                             std::string_view method,
                                                             const DataServer& server,
                                                             const Tick& tick) {
  if (server.direct) {
    ASSIGN_OR_RETURN(std::optional<DirectLines::Lent> lent,
                     monitor.connection().direct_lines().Take(server.address, tick));
    if (lent)
      return std::make_unique<DirectStream>(monitor, method, server.address, *std::move(lent));
  }
  return std::make_unique<Stream>(monitor, Purpose::kData, method, server.address);
}

}  // namespace shardkeep::internal
