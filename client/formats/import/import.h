// Making a checkpoint from files.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/import/survey.h"
#include "client/formats/progress.h"
#include "shardkeep/client.h"

namespace shardkeep::internal {

struct ImportOptions {
  SaveOptions save = {};
  // Goes before every key, but not before the names of attached files.
  std::string add_prefix = {};
  // The entries of each model that is left to Python, in the survey's order.
  std::vector<std::span<const SaveEntry>> unpickled = {};
};

struct ImportReport {
  Format format;
  CheckpointInfo checkpoint;
  // What the user should know, such as files that were passed over.
  std::vector<std::string> notes;
};

// Saves what `survey` found as RUN/NAME, whole or not at all, in bounded memory.
absl::StatusOr<ImportReport> Import(const Client& client, const Survey& survey,
                                    std::string_view name, ImportOptions options,
                                    const Progress& progress = {});

}  // namespace shardkeep::internal
