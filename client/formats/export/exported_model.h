// The share of an export that goes in one model's files.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/export/selection.h"
#include "client/formats/hf_index.h"
#include "client/formats/original.h"
#include "client/formats/weights_name.h"

namespace shardkeep::internal {

struct ExportedModel {
  // Null unless it was imported from a folder.
  const OriginalModel* original = nullptr;
  // The slices of each of the original's files.
  std::vector<std::vector<Slice>> slices = {};
  // Under the keys that they have in its files.
  Selection selection = {};
  // Whether that is all of the original, as it was.
  bool is_unchanged = false;
  // For one with no original: its subfolder, and the text of files that belong beside it.
  std::string folder = {};
  std::map<std::string, std::string> settings = {};

  std::string subfolder() const { return original == nullptr ? folder : original->subfolder; }
  bool was(Packing packing) const { return original != nullptr && original->packing == packing; }

  // What the original's files were named after, if that is anything that a loader knows.
  std::optional<WeightsName> OriginalName() const;
  // For an original of safetensors: each key in the file that it came from. A key that was only
  // recorded as tied to another is in none.
  WeightMap OriginalWeightMap() const;
};

// The models of `original` that `selection` has anything of. They point into both, and into
// `entries`, which are all of the checkpoint's.
absl::StatusOr<std::vector<ExportedModel>> DivideAmongModels(const Selection& selection,
                                                             const OriginalFolder& original,
                                                             std::span<const StoredEntry> entries);

}  // namespace shardkeep::internal
