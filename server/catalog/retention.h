// Which checkpoints a retention policy lets go.
#pragma once

#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "shardkeep/v1/types.pb.h"

namespace shardkeep::server {

absl::Status ValidateRetention(const v1::Retention& policy);
bool KeepsEverything(const v1::Retention& policy);

// `run` and the result are in commit order.
std::vector<const v1::Checkpoint*> Expired(const v1::Retention& policy,
                                           std::span<const v1::Checkpoint> run, absl::Time now);

}  // namespace shardkeep::server
