// A blob store in a local directory.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "server/storage/blob_store.h"

namespace shardkeep::server {

// A file that is there only to be removed when the disk is full.
inline constexpr char kBallastName[] = "ballast";

// `directory` exists, and the caller has it to itself for as long as `check_directory` succeeds.
// `files` outlives the store.
absl::StatusOr<std::unique_ptr<BlobStore>> OpenLocalBlobStore(
    FileSystem& files, const std::string& directory,
    std::function<absl::Status()> check_directory = absl::OkStatus);

}  // namespace shardkeep::server
