// Deciding which safetensors files an export writes, and what goes in each. No I/O.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/export/selection.h"
#include "client/formats/hf_index.h"
#include "client/formats/portions.h"
#include "client/formats/safetensors.h"
#include "client/formats/weights_name.h"

namespace shardkeep::internal {

struct LayoutOptions {
  // The most tensor bytes in one file, unless one tensor is larger.
  int64_t max_file_bytes = 5'000'000'000;
  // In place of that limit, the file for each key.
  std::optional<WeightMap> weight_map = {};
  // DCP's per-rank form, which keeps the shards as they were saved.
  bool sharded = false;
  // Write one tensor of each tied group, as safetensors.torch.save_model does.
  bool drop_tied = false;
  // What the files are named after.
  WeightsName name = {};
  // If everything fits in one file, give it the name that needs no index.
  bool prefer_single = false;
};

struct PlannedFile {
  std::string name;
  SafetensorsHeader header;
  // One for each tensor of the header.
  std::vector<Slice> slices;
};

struct LeftOut {
  std::string key;
  std::string reason;
};

struct ExportPlan {
  std::vector<PlannedFile> files;
  std::vector<LeftOut> left_out;
  std::vector<std::string> notes;
};

// `world_size` is the checkpoint's. `metadata` goes in every file. The plan points where
// `selection` does.
absl::StatusOr<ExportPlan> PlanExport(const Selection& selection, int world_size,
                                      const Metadata& metadata, const LayoutOptions& options);

// Whether a plan for `selection`, of a checkpoint that one rank saved, would leave nothing out.
bool FitsInSafetensors(const Selection& selection);

// Such as "5GB" (powers of 1,000, as transformers counts), "512MiB" or "1000000".
absl::StatusOr<int64_t> ParseByteSize(std::string_view text);

}  // namespace shardkeep::internal
