// Copying a checkpoint to any name, on its server or another.
#pragma once

#include <string_view>

#include "shardkeep/client.h"

namespace shardkeep::internal {

struct CopyOptions {
  CallOptions call = {};
  bool overwrite = false;
  // As in SaveOptions, where the bytes move.
  bool compress = false;
  // A parent in the source's run is named as if it had been copied too.
  bool moves_parent = false;
  // As in SaveOptions.
  bool fills_gap = false;
};

// Within a project this is Admin::Copy. Projects share no pieces, so between two the bytes pass
// through this process, in bounded memory. Either way the copy appears whole or not at all.
absl::StatusOr<CheckpointInfo> Copy(const Client& client, std::string_view source,
                                    std::string_view destination, const CopyOptions& copy);

// Always passes the bytes through this process.
absl::StatusOr<CheckpointInfo> CopyBetween(const Client& from, std::string_view source,
                                           const Client& to, std::string_view destination,
                                           const CopyOptions& copy);

}  // namespace shardkeep::internal
