#include "transport/heartbeat.h"

#include <array>

#include "shardkeep/v1/types.pb.h"

namespace shardkeep {
namespace {

// How a HeartbeatFrame begins: the varint of its field's number and wire type.
constexpr std::array kTag = {std::byte{0xfa}, std::byte{0x7f}};

}  // namespace

Outbound EncodeHeartbeat(const v1::Heartbeat& heartbeat) {
  v1::HeartbeatFrame frame;
  *frame.mutable_heartbeat() = heartbeat;
  return Encode(frame);
}

bool DecodeHeartbeat(const Inbound& frame, v1::Heartbeat* heartbeat) {
  SliceReader reader(frame.slices);
  std::array<std::byte, kTag.size()> start{};
  if (reader.remaining() >= start.size()) reader.CopyTo(start);
  v1::HeartbeatFrame decoded;
  if (start != kTag || !Decode(frame, &decoded).ok()) return false;
  *heartbeat = decoded.heartbeat();
  return true;
}

}  // namespace shardkeep
