// Everything in a folder that is being imported, at any depth.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/paths.h"

namespace shardkeep::internal {

// Names count from the folder, and pass ValidateFileName.
struct FolderTree {
  std::vector<std::string> files;
  std::vector<std::string> empty_folders;
  // What was passed over, and why.
  std::vector<std::string> notes;
};

// Follows symbolic links, as the hub's cache needs. Passes over what has no contents to store, such
// as a socket, and over Shardkeep's own folders. With `skip_caches`, also over those in which Git
// and the hub's client keep their copies.
absl::StatusOr<FolderTree> ListTree(const Path& folder, bool skip_caches);

}  // namespace shardkeep::internal
