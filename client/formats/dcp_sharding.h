// DCP's per-rank form of safetensors, as HuggingFaceStorageWriter(save_distributed=True) writes it.
//
// Each rank writes shard-RANK-model-I-of-N.safetensors, numbered from 1. A file holds the rank's
// shards as if they were whole tensors, and its metadata says where each belongs. DCP records
// neither the whole shapes nor the number of ranks. Shardkeep's export adds the shapes, in a field
// that DCP ignores, so that the loss of the last rank's file can be noticed.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/formats/safetensors.h"

namespace shardkeep::internal {

inline constexpr char kRankFileGlob[] = "shard-*-model-*-of-*.safetensors";

struct ShardPlace {
  Dims offsets;
  std::optional<Dims> whole_shape;
};

// By key.
using ShardPlaces = std::map<std::string, ShardPlace>;

// Removes DCP's fields from `metadata`. Nothing if the file is not one of DCP's.
absl::StatusOr<std::optional<ShardPlaces>> TakeShardPlaces(Metadata& metadata);

void PutShardPlaces(const ShardPlaces& placements, Metadata& metadata);

}  // namespace shardkeep::internal
