// Deciding every file of an export, before any is written.
//
// A model that was imported from a folder, and that the options leave as it is, comes back in its
// own files, byte for byte. Any other is written as new safetensors, under the name that its loader
// looks for. The attached files go with either.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/export/options.h"
#include "client/formats/portions.h"

namespace shardkeep::internal {

// A file to write: some text, then stored bytes.
struct Output {
  std::string name;
  std::string text = {};
  std::vector<Slice> slices = {};
  bool executable = false;

  int64_t bytes() const { return std::ssize(text) + BytesOf(slices); }
};

struct Outputs {
  // In the order to publish them.
  std::vector<Output> files;
  std::vector<std::string> empty_folders;
  // As StagedOutput takes them.
  std::vector<std::string> rivals;
  ExportReport report;
};

// Nothing if the export needs new pickles. The slices point into `checkpoint`. `path` is empty
// if the files are not going to a disk.
absl::StatusOr<std::optional<Outputs>> PlanOutputs(Checkpoint& checkpoint, const Path& path,
                                                   const ExportOptions& options);

}  // namespace shardkeep::internal
