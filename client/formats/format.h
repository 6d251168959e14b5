// The formats that checkpoints are imported from and exported to.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/formats/paths.h"

namespace shardkeep::internal {

enum class Format : uint8_t { kSafetensors, kHf, kTorch, kDcp, kFiles, kNpz };

// "safetensors", "hf", "torch", "dcp", "files" or "npz".
std::string_view FormatName(Format format);
// A format to export in, which npz is not.
absl::StatusOr<Format> ParseFormat(std::string_view name);

// The format that a file's extension implies, for writing it.
absl::StatusOr<Format> FormatForName(const Path& path);

// How one model's tensors lie in its files.
enum class Packing : uint8_t {
  kSafetensors,
  kTorch,
  kDcp,
  kNpz,
  // A file for each rank, which holds that rank's shards.
  kRankSafetensors,
  kRankTorch,
};

// "safetensors", "torch", "dcp", "npz", "rank_safetensors" or "rank_torch". These are stored.
std::string_view PackingName(Packing packing);
absl::StatusOr<Packing> ParsePacking(std::string_view name);

// Whether the files are pickles, or may hold them.
inline bool IsLeftToPython(Packing packing) {
  return packing != Packing::kSafetensors && packing != Packing::kRankSafetensors;
}

}  // namespace shardkeep::internal
