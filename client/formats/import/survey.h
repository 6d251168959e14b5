// All that an import of a path would store, short of reading the weights.
//
// The rule for a folder: its weights become entries, and every other file is attached, at any depth
// and of any size. Only second copies of those weights are left behind, and a note names them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/import/locate.h"
#include "client/formats/input_file.h"

namespace shardkeep::internal {

struct Attachment {
  // Counts from the folder.
  std::string name;
  InputFile file;
};

struct Survey : Located {
  std::vector<Attachment> attachments = {};
  std::vector<std::string> empty_folders = {};

  bool NeedsPython() const;
};

// With `as_files` nothing is taken for weights, so everything is attached.
absl::StatusOr<Survey> SurveyPath(const Path& path, bool as_files);

}  // namespace shardkeep::internal
