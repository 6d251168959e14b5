// Folders in which each rank wrote a torch.save file, such as model_world_size_8_rank_3.pt.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/paths.h"

namespace shardkeep::internal {

// Those of the folder's `names` that hold the model, in order of rank. None if no name ends in a
// rank. Of several series of files, the model's is the one that has "model" in its name. Refuses a
// series that lacks a rank, as far as the names tell.
absl::StatusOr<std::vector<Path>> FindRankFiles(const Path& folder,
                                                std::span<const std::string> names);

}  // namespace shardkeep::internal
