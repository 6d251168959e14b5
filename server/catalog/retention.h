// Retention's rules, as the catalog's messages give them.
#pragma once

#include "absl/status/status.h"
#include "common/retained_run.h"
#include "shardkeep/v1/types.pb.h"

namespace shardkeep::server {

absl::Status ValidateRetention(const v1::Retention& policy);

// In place of any of the same version.
void PutInRun(const v1::Checkpoint& checkpoint, RetainedRun& run);

}  // namespace shardkeep::server
