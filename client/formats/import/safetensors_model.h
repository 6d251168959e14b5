// Describing the tensors in safetensors files, for a save.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/import/locate.h"
#include "client/formats/safetensors.h"
#include "shardkeep/state.h"

namespace shardkeep::internal {

struct SafetensorsModel {
  // Their bytes are read as they are saved.
  std::vector<SaveEntry> tensors;
  Metadata metadata;
  std::vector<std::string> notes;
};

// Reads and checks the headers. Errors name the file and the cause.
absl::StatusOr<SafetensorsModel> ReadSafetensorsModel(const Model& model);

}  // namespace shardkeep::internal
