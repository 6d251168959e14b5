// Exporting to a safetensors file or a Hugging Face model folder.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/export_plan.h"
#include "client/formats/format.h"
#include "client/formats/progress.h"
#include "client/formats/selection.h"
#include "client/formats/staged_output.h"
#include "shardkeep/client.h"

namespace shardkeep::internal {

struct ExportOptions {
  Format format = Format::kSafetensors;
  SelectOptions select = {};
  // These three are for Format::kHf, as in LayoutOptions. `index` is the path of one to follow.
  std::optional<int64_t> max_shard_bytes = {};
  Path index = {};
  bool sharded = false;
  // For Format::kSafetensors and Format::kHf.
  bool drop_tied = false;
  // Replace an earlier export at the same path.
  bool force = false;
  CallOptions call = {};
};

// That the options suit the format and each other.
absl::Status ValidateExportOptions(const ExportOptions& options);

// Refuses if an earlier export is in the way, unless `force`. `names` are for a folder.
absl::StatusOr<std::unique_ptr<StagedOutput>> StageExport(Format format, const Path& path,
                                                          std::vector<std::string> names,
                                                          bool force);

struct ExportReport {
  // RUN/NAME, never "latest".
  std::string checkpoint;
  // The names of the files written, and their total size.
  std::vector<std::string> files;
  int64_t bytes = 0;
  // What was selected but has no place in the format.
  std::vector<LeftOut> left_out;
  std::vector<std::string> notes;
};

// Writes RUN/NAME or RUN/latest to `path` in bounded memory. The format is not a pickle. OK
// survives power loss, and output is never visible half-written: see StagedOutput.
absl::StatusOr<ExportReport> Export(const Client& client, std::string_view name, const Path& path,
                                    const ExportOptions& options, const Progress& progress = {});

}  // namespace shardkeep::internal
