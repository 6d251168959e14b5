// The formats that checkpoints are imported from and exported to, and how to tell them apart.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/formats/paths.h"

namespace shardkeep::internal {

enum class Format : uint8_t { kSafetensors, kHf, kTorch, kDcp, kNpz };

// "safetensors", "hf", "torch", "dcp" or "npz".
std::string_view FormatName(Format format);
// A format to export in, which npz is not.
absl::StatusOr<Format> ParseFormat(std::string_view name);

// The format that a file's extension implies, for writing it.
absl::StatusOr<Format> FormatForName(const Path& path);

// The formats that are pickles, or may hold them.
inline bool IsLeftToPython(Format format) {
  return format == Format::kTorch || format == Format::kDcp || format == Format::kNpz;
}

// Where the weights are.
struct Located {
  Format format;
  // A weights file; an index, which ends in ".json"; or a folder of DCP's files.
  Path weights;
  // The model folder whose other files belong with the weights. Empty if there is none.
  Path folder = {};

  bool is_index() const { return weights.extension() == ".json"; }
};

// Judges a file by its first bytes, and a folder by the names in it. An index stands for its
// folder, which settles any doubt about which weights are meant.
absl::StatusOr<Located> Locate(const Path& path);

// Whether a file's name is such as model-00002-of-00005.safetensors.
bool IsOneOfSeveral(const std::string& name);

}  // namespace shardkeep::internal
