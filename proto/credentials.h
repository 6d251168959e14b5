// Reading the keys and certificates that both ends of a connection use.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace shardkeep {

// Empty for an empty path. Errors name the file.
absl::StatusOr<std::string> ReadPem(const std::string& path);

}  // namespace shardkeep
