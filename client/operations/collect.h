// Reclaiming space on a server that may have only just started.
#pragma once

#include <functional>

#include "shardkeep/admin.h"

namespace shardkeep::internal {

// Admin::Collect, after waiting out the time that a restarted server leaves interrupted saves and
// loads to come back. `on_wait` hears how long that is.
absl::StatusOr<CollectResult> CollectWhenAllowed(
    const Client& client, bool dry_run, const CallOptions& call,
    const std::function<void(absl::Duration)>& on_wait = {});

}  // namespace shardkeep::internal
