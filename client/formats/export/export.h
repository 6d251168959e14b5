// Exporting, as far as that takes no pickling.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/export/options.h"
#include "client/formats/export/staged_output.h"
#include "client/formats/progress.h"
#include "shardkeep/client.h"

namespace shardkeep::internal {

// That the options suit the format and each other.
absl::Status ValidateExportOptions(const ExportOptions& options);

// A place for files that Python writes. Refuses if an earlier export is in the way, unless `force`.
// `names` are for a folder.
absl::StatusOr<std::unique_ptr<StagedOutput>> StageExport(Format format, const Path& path,
                                                          std::vector<std::string> names,
                                                          bool force);

// Writes RUN/NAME or RUN/latest to `path` in bounded memory. OK survives power loss, and output is
// never visible half-written: see StagedOutput. If new pickles are needed, it writes nothing and
// returns nothing, and the export is Python's to do.
absl::StatusOr<std::optional<ExportReport>> Export(const Client& client, std::string_view name,
                                                   const Path& path, const ExportOptions& options,
                                                   const Progress& progress = {});

}  // namespace shardkeep::internal
