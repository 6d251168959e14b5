// The lines of a settings file, however the operator's editor saved it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace shardkeep::server {

struct SettingLine {
  int number;        // From 1.
  std::string text;  // Without the space around it.
  size_t indent;     // How much of that came before it.
};

// Leaves out blank lines and those that start with #.
absl::StatusOr<std::vector<SettingLine>> SettingLines(std::string_view text);

// Refuses a no-break space, which comes with pasted text, and may be a separator or part of a
// value.
absl::Status CheckSpaces(std::string_view setting);

}  // namespace shardkeep::server
