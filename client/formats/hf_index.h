// The index of a Hugging Face model folder: which file holds each key.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "client/formats/paths.h"

namespace shardkeep::internal {

inline constexpr char kIndexFile[] = "model.safetensors.index.json";

// From a tensor's key to a file name.
using WeightMap = std::map<std::string, std::string>;

// Every file name in the result passes ValidateFileName. Errors name the index.
absl::StatusOr<WeightMap> ReadIndex(const Path& path);

std::string EncodeIndex(const WeightMap& weight_map, int64_t total_bytes);

}  // namespace shardkeep::internal
