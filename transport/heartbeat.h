// What travels on any call beside its own messages: heartbeats, and the headers that set them up.
//
// Proxies end a stream that is quiet in either direction, and HTTP/2's pings do not pass through
// them. So a client may ask the server for a heartbeat at intervals, and answers each with its own.
#pragma once

#include <algorithm>

#include "absl/time/time.h"
#include "transport/frame.h"

namespace shardkeep {

namespace v1 {
class Heartbeat;
}

// The interval that the client wants, in milliseconds. Without it, the server sends none.
inline constexpr char kHeartbeatHeader[] = "shardkeep-heartbeat-ms";
// Calls with the same text here share one fair share of a busy server.
inline constexpr char kPartyHeader[] = "shardkeep-party";

// For a call that gives up after `timeout` without progress.
inline absl::Duration HeartbeatInterval(absl::Duration timeout) {
  return std::min(timeout / 4, absl::Seconds(10));
}

Outbound EncodeHeartbeat(const v1::Heartbeat& heartbeat);
// False if the frame is one of the call's own messages.
bool DecodeHeartbeat(const Inbound& frame, v1::Heartbeat* heartbeat);

}  // namespace shardkeep
