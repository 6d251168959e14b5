// Asking whether a server is new enough. An older one would drop the fields that it does not know,
// without a word.
#pragma once

#include <string_view>

#include "client/rpc/connection.h"

namespace shardkeep::internal {

// Also notes the server's features in the connection.
absl::Status Ping(Connection& connection, const CallOptions& call);

absl::StatusOr<bool> HasFeature(Connection& connection, std::string_view feature,
                                const CallOptions& call);

// FAILED_PRECONDITION unless it has. `purpose` follows "cannot", as in "follow a run".
absl::Status RequireFeature(Connection& connection, std::string_view feature,
                            std::string_view purpose, const CallOptions& call);

}  // namespace shardkeep::internal
