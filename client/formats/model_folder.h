// What a model folder holds besides the tensors themselves.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/format.h"
#include "client/formats/hf_index.h"

namespace shardkeep::internal {

// Small files that are kept with a checkpoint, by name.
using Attachments = std::map<std::string, std::string>;

struct FolderSurvey {
  // The files that hold the tensors. All exist.
  std::vector<Path> weight_files;
  // Empty without an index.
  WeightMap weight_map;
  // Configuration, tokenizer and the like: the folder's own small files that are not weights.
  Attachments attachments;
  // What was passed over, and why.
  std::vector<std::string> notes;
};

// For every format. Follows symbolic links, as the hub's cache needs.
absl::StatusOr<FolderSurvey> SurveyFolder(const Located& located);

// That each key of the index is in the file that the index names. `file_of` says where each key was
// found. Keys that the index omits are loaded by transformers, so they only earn a note.
absl::Status CheckAgainstIndex(const Located& located, const WeightMap& weight_map,
                               const std::map<std::string, Path>& file_of,
                               std::vector<std::string>& notes);

}  // namespace shardkeep::internal
