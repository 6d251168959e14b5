// The token file: who may do what, in which projects.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace shardkeep::server {

// Each includes those before it.
enum class Right { kRead, kWrite, kAdmin };

std::string_view RightName(Right right);

// One line of the file: NAME sha256:HEX RIGHT PROJECT[,PROJECT...], with * for every project.
struct Grant {
  std::string name;
  std::string token_sha256;
  Right right = Right::kRead;
  // Empty means all.
  std::set<std::string, std::less<>> projects;
};

// Errors give the line's number, but never its text, which may hold a token by mistake.
absl::StatusOr<std::vector<Grant>> ParseTokenFile(std::string_view text);

struct NewToken {
  std::string token;
  std::string line;
};

// A token has 256 random bits, so an unsalted hash of it is safe to store.
absl::StatusOr<NewToken> MakeToken(std::string_view name, std::string_view right,
                                   std::string_view projects);

}  // namespace shardkeep::server
