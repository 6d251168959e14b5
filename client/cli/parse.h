// Parsing a command line against the command tables.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/command.h"

namespace shardkeep::internal::cli {

struct Invocation {
  // Null if the user asked for `text`: help, or the version.
  const Command* command = nullptr;
  // The command's own, and those of the commands above it.
  Arguments arguments = {};
  std::string text = {};
};

// `words` come after the program's name.
absl::StatusOr<Invocation> Parse(const Command& root, std::vector<std::string> words);

}  // namespace shardkeep::internal::cli
