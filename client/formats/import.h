// Importing safetensors files and Hugging Face model folders.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/format.h"
#include "client/formats/model_folder.h"
#include "client/formats/progress.h"
#include "shardkeep/client.h"

namespace shardkeep::internal {

// A checkpoint on disk, checked and described. Its tensors' bytes are read as they are saved.
struct Source {
  std::vector<SaveEntry> tensors;
  Attachments attachments;
  std::vector<std::string> notes;
};

// `located` is not a pickle. Errors name the file and the cause.
absl::StatusOr<Source> ReadSource(const Located& located);

struct ImportReport {
  Format format;
  CheckpointInfo checkpoint;
  // What the user should know, such as files that were passed over.
  std::vector<std::string> notes;
};

// Saves what is at `located` as RUN/NAME, whole or not at all, in bounded memory.
absl::StatusOr<ImportReport> Import(const Client& client, const Located& located,
                                    std::string_view name, SaveOptions options,
                                    const Progress& progress = {});

}  // namespace shardkeep::internal
