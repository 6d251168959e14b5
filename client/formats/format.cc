#include "client/formats/format.h"

#include <algorithm>
#include <array>

#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

constexpr auto kFormatNames =
    std::to_array<std::string_view>({"safetensors", "hf", "torch", "dcp", "files", "npz"});
constexpr auto kPackingNames = std::to_array<std::string_view>(
    {"safetensors", "torch", "dcp", "npz", "rank_safetensors", "rank_torch"});

constexpr char kFormatChoices[] = "safetensors, hf, torch, dcp or files";

}  // namespace

std::string_view FormatName(Format format) { return kFormatNames.at(static_cast<size_t>(format)); }

absl::StatusOr<Format> ParseFormat(std::string_view name) {
  const auto* found = std::ranges::find(kFormatNames, name);
  if (found != kFormatNames.end() && name != FormatName(Format::kNpz))
    return static_cast<Format>(found - kFormatNames.begin());
  return InvalidArgument("unknown format {}: choose {}", Quote(name), kFormatChoices);
}

absl::StatusOr<Format> FormatForName(const Path& path) {
  const Path extension = path.extension();
  if (extension == ".safetensors") return Format::kSafetensors;
  if (extension == ".pt" || extension == ".pth" || extension == ".bin") return Format::kTorch;
  return InFile(path, InvalidArgument("give a format: {}", kFormatChoices));
}

std::string_view PackingName(Packing packing) {
  return kPackingNames.at(static_cast<size_t>(packing));
}

absl::StatusOr<Packing> ParsePacking(std::string_view name) {
  const auto* found = std::ranges::find(kPackingNames, name);
  if (found == kPackingNames.end()) return InvalidArgument("unknown packing {}", Quote(name));
  return static_cast<Packing>(found - kPackingNames.begin());
}

}  // namespace shardkeep::internal
