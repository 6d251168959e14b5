// Lets any name on the command line be a shardkeep:// URL.
#pragma once

#include <string>

#include "client/cli/command.h"

namespace shardkeep::internal::cli {

struct SecondServer {
  // Empty if the command uses only one.
  std::string server;
  StoreUse store = StoreUse::kNone;
};

// Leaves plain names in `arguments`, and their server in --server.
absl::StatusOr<SecondServer> ResolveUrls(const Command& command, Arguments& arguments);

}  // namespace shardkeep::internal::cli
