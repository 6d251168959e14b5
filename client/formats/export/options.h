// What an export is asked for, and what it answers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "client/formats/export/export_plan.h"
#include "client/formats/export/selection.h"
#include "client/formats/format.h"
#include "shardkeep/client.h"

namespace shardkeep::internal {

struct ExportOptions {
  Format format = Format::kSafetensors;
  SelectOptions select = {};
  // These three are for Format::kHf, as in LayoutOptions. `index` is the path of one to follow.
  std::optional<int64_t> max_shard_bytes = {};
  Path index = {};
  bool sharded = false;
  // For Format::kHf: leave out what only training needs, as ChooseModels has it.
  bool model_only = false;
  // For Format::kSafetensors and Format::kHf.
  bool drop_tied = false;
  // Replace an earlier export at the same path.
  bool force = false;
  CallOptions call = {};

  bool sets_files() const { return max_shard_bytes || !index.empty() || sharded; }
};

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

}  // namespace shardkeep::internal
