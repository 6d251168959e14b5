// A blob store in a local directory.
#pragma once

#include <memory>
#include <string>

#include "server/storage/blob_store.h"

namespace shardkeep {

// `directory` exists, and the caller has it to itself. `files` outlives the store.
absl::StatusOr<std::unique_ptr<BlobStore>> OpenLocalBlobStore(FileSystem& files,
                                                              const std::string& directory);

}  // namespace shardkeep
