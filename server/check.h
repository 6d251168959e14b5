// `shardkeep-server check`: tries a directory or a bucket as a store would use it.
#pragma once

#include "absl/status/status.h"
#include "server/store/store_options.h"

namespace shardkeep::server {

// Prints a line for each finding. It works in a folder of its own, which it removes, so it may run
// beside a server. It fails if a store would.
absl::Status CheckStorage(const StoreOptions& options);

}  // namespace shardkeep::server
