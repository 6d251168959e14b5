// What to tell a user before, or after, a change to a run that they may not have meant.
#pragma once

#include <string>
#include <string_view>

#include "shardkeep/client.h"

namespace shardkeep::internal {

// The error that the server would give to deleting or replacing what `name` led to.
absl::Status CheckRemovable(std::string_view name, const CheckpointInfo& found);

// For CheckpointInfo::rewound_from. Empty if that is.
std::string RewindWarning(std::string_view name, std::string_view rewound_from);

}  // namespace shardkeep::internal
