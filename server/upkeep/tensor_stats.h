// The least, greatest and mean number in a stored tensor.
#pragma once

#include <cstdint>

#include "server/base/pace.h"
#include "server/catalog/piece_finder.h"
#include "server/format/manifest.h"
#include "shardkeep/v1/admin.pb.h"

namespace shardkeep::server {

// Reads the tensor a piece at a time. DATA_LOSS names the key.
absl::StatusOr<v1::TensorStats> Summarise(const Manifest& manifest, uint32_t entry,
                                          PieceFinder& finder, const Pace& pace);

}  // namespace shardkeep::server
