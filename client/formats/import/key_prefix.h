// Putting text before the keys of a state that is being imported.
#pragma once

#include <span>
#include <string>

#include "absl/status/status.h"
#include "shardkeep/state.h"

namespace shardkeep::internal {

// Each dot in `prefix` is a step down, so "model." gives what saving {"model": state} would. That
// takes rewriting the entries' nesting, whose form shardkeep/_state/nesting.py describes.
absl::Status AddKeyPrefix(const std::string& prefix, std::span<SaveEntry> state);

}  // namespace shardkeep::internal
