// Reading the keys and certificates that both ends of a connection use.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace shardkeep {

// All of a file of under 4 MiB. Errors name it.
absl::StatusOr<std::string> ReadCredentialFile(const std::string& path);

// Without the space around it, such as the newline that ends a file.
absl::StatusOr<std::string> TidyToken(std::string token);
absl::StatusOr<std::string> ReadToken(const std::string& path);

// Empty for an empty path. Errors name the file.
absl::StatusOr<std::string> ReadPem(const std::string& path);

// The file of the authorities that this system trusts, or nothing. A wheel's OpenSSL and libcurl
// know only the place where the system that built them has it.
std::string SystemAuthorities();

}  // namespace shardkeep
