#include "server/rpc/serving.h"

#include "server/store/store.h"

namespace shardkeep::server {

absl::Status Serving::CheckRole(RequiredRole role) const {
  // What it knows is stale. A client that dials again may find its successor.
  if (roles.store != nullptr && roles.store->ledger.replaced()) return roles.store->ledger.Health();
  if (role == RequiredRole::kCatalog && roles.store == nullptr) {
    return absl::FailedPreconditionError("this is a data server; connect to its catalog");
  }
  if (role == RequiredRole::kData && roles.link == nullptr) {
    return absl::FailedPreconditionError("this is a catalog; use the data servers that it names");
  }
  return absl::OkStatus();
}

WireStatus Serving::Conclude(const absl::Status& outcome) const {
  if (absl::IsUnauthenticated(outcome) || absl::IsPermissionDenied(outcome)) {
    ++roles.metrics.refused_calls;
  }
  return ToWire(outcome);
}

void Pulse::Start(absl::Duration interval, const Lane& lane) {
  interval_ = interval;
  beat_at_ = Clock::Real().Steady();
  lane_messages_ = lane.messages();
}

std::optional<v1::Heartbeat> Pulse::BeatIfDue(absl::Time now, const Lane& lane, bool admitted,
                                              const Serving& serving) {
  if (now - beat_at_ < interval_) return std::nullopt;
  beat_at_ = now;
  v1::Heartbeat heartbeat;
  const uint64_t messages_before = std::exchange(lane_messages_, lane.messages());
  heartbeat.set_advancing(!admitted && lane_messages_ > messages_before);
  heartbeat.set_waiting_for(serving.roles.blobs.waits().LongerThan(interval_));
  return heartbeat;
}

}  // namespace shardkeep::server
