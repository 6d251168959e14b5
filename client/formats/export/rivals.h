// What an earlier export may have left in a folder, and a loader could take for part of a new one.
// The results are globs, as StagedOutput takes them.
#pragma once

#include <string>
#include <vector>

#include "client/formats/paths.h"
#include "client/formats/weights_name.h"

namespace shardkeep::internal {

// For the weights called `name` in `subfolder` of `folder`. Loaders prefer safetensors, so those
// are rivals to any format.
std::vector<std::string> RivalsOf(const Path& folder, const std::string& subfolder,
                                  const WeightsName& name);

std::vector<std::string> DcpRivals();

}  // namespace shardkeep::internal
