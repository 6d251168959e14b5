// What a call is to the server, whether gRPC or the direct channel carries it.
#pragma once

#include <cstdint>
#include <optional>

#include "server/rpc/handler.h"
#include "server/rpc/lane.h"
#include "transport/convert.h"

namespace shardkeep::server {

// What all the calls of one listener share.
struct Serving {
  // Whether this server can answer the method now.
  absl::Status CheckRole(RequiredRole role) const;
  // Counts a call's outcome, and gives it the form in which it is sent.
  WireStatus Conclude(const absl::Status& outcome) const;

  const Roles& roles;
  const Access& access;
};

// One call's heartbeats. By default there are none.
class Pulse {
 public:
  void Start(absl::Duration interval, const Lane& lane);
  std::optional<v1::Heartbeat> BeatIfDue(absl::Time now, const Lane& lane, bool admitted,
                                         const Serving& serving);

 private:
  absl::Duration interval_ = absl::InfiniteDuration();
  absl::Time beat_at_;
  uint64_t lane_messages_ = 0;  // At the last heartbeat.
};

}  // namespace shardkeep::server
