#include "client/formats/export/export_plan.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "client/formats/dcp_sharding.h"
#include "client/formats/export/quantized.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

// A state_dict's `_metadata`. Nearly every module has one, and no loader of safetensors wants it.
bool IsModuleVersions(const Entry& entry) {
  return entry.kind == EntryKind::kValue && entry.key.ends_with("__state_dict_metadata__");
}

using Tensors = std::vector<const Selected*>;
// The tensors of each file, by the file's name.
using Groups = std::map<std::string, Tensors>;
// For a tensor that is written, the keys tied to it that are not.
using Aliases = std::map<const Selected*, std::vector<std::string>>;

std::optional<std::string> WhyLeftOut(const Selected& selected, int world_size) {
  const Entry& entry = selected.stored->entry;
  if (entry.kind != EntryKind::kTensor && entry.key.ends_with(kSubclassSuffix)) {
    return "a tensor's class; only its inner tensors are written";
  }
  if (entry.kind != EntryKind::kTensor) return "not a tensor";
  if (entry.per_rank && world_size > 1) return "each rank has its own";
  return WhyNotInSafetensors(selected.key, selected.dtype, entry.shape);
}

// Removes the tied tensors that the options ask not to write.
Aliases DropTied(const LayoutOptions& options, Tensors& tensors) {
  const auto listed = [&](const Selected* tensor) {
    return !options.weight_map || options.weight_map->contains(tensor->key);
  };
  const auto group_of = [](const Selected* tensor) -> std::string_view {
    return tensor->tied_to.empty() ? tensor->key : tensor->tied_to;
  };
  std::map<std::string_view, const Selected*> written;
  for (const Selected* tensor : tensors) {
    if (listed(tensor)) written.emplace(group_of(tensor), tensor);
  }

  Aliases aliases;
  std::erase_if(tensors, [&](const Selected* tensor) {
    const auto kept = written.find(group_of(tensor));
    if (kept == written.end() || kept->second == tensor) return false;
    if (listed(tensor) && !options.drop_tied) return false;
    aliases[kept->second].push_back(tensor->key);
    return true;
  });
  return aliases;
}

Slice WholeOf(const Selected& tensor) {
  return {tensor.stored, Box::Whole(tensor.stored->entry.shape), tensor.dtype};
}

Groups GroupBySize(const Tensors& tensors, const LayoutOptions& options) {
  std::vector<Tensors> files(1);
  int64_t used_bytes = 0;
  for (const Selected* tensor : tensors) {
    const int64_t bytes = WholeOf(*tensor).bytes();
    if (bytes > options.max_file_bytes - used_bytes && !files.back().empty()) {
      files.emplace_back();
      used_bytes = 0;
    }
    files.back().push_back(tensor);
    used_bytes += bytes;
  }
  if (files.size() == 1 && options.prefer_single) return {{options.name.Single(), files.front()}};
  Groups groups;
  for (size_t i = 0; i < files.size(); ++i) groups[options.name.Shard(i, files.size())] = files[i];
  return groups;
}

absl::StatusOr<Groups> GroupByIndex(const Tensors& tensors, WeightMap weight_map,
                                    std::vector<std::string>& notes) {
  Groups groups;
  std::vector<std::string> unplaced;
  for (const Selected* tensor : tensors) {
    const auto item = weight_map.extract(tensor->key);
    if (item.empty()) {
      unplaced.push_back(tensor->key);
    } else if (!item.mapped().ends_with(".safetensors")) {
      return InvalidArgument("the index names {}, which is not a safetensors file",
                             Quote(item.mapped()));
    } else {
      groups[item.mapped()].push_back(tensor);
    }
  }
  if (!unplaced.empty()) {
    return InvalidArgument("the index has no file for {}; select the keys or strip their prefix",
                           QuoteSome(unplaced));
  }
  std::vector<std::string> absent;
  for (const auto& [key, name] : weight_map) absent.push_back(key);
  if (!absent.empty()) {
    notes.push_back("the given index lists keys that were not written: " + QuoteSome(absent));
  }
  return groups;
}

// The slices of one file, and the tensor that each is part of.
using Parts = std::vector<std::pair<const Selected*, Slice>>;

std::map<std::string, Parts> WholeTensors(const Groups& groups) {
  std::map<std::string, Parts> files;
  for (const auto& [name, tensors] : groups) {
    Parts& parts = files[name];
    for (const Selected* tensor : tensors) parts.emplace_back(tensor, WholeOf(*tensor));
  }
  return files;
}

// A file has room for one box of a key, so a rank's further boxes go to made-up ranks past the end.
std::map<std::string, Parts> ShardsByRank(const Groups& groups, int64_t world_size) {
  std::map<std::string, Parts> files;
  size_t index = 0;
  for (const auto& [name, tensors] : groups) {
    const std::string suffix = WeightsName().Shard(index++, groups.size());
    for (const Selected* tensor : tensors) {
      std::vector<StoredShard> shards = tensor->stored->shards;
      std::erase_if(shards, [](const StoredShard& shard) { return shard.box.empty(); });
      if (shards.empty() || tensor->stored->replicas_differ) shards = {{WholeOf(*tensor).box, 0}};
      std::map<int, int64_t> boxes_of_rank;
      for (const StoredShard& shard : shards) {
        const int64_t rank = shard.rank + world_size * boxes_of_rank[shard.rank]++;
        files[fmt::format("shard-{:05}-{}", rank + 1, suffix)].emplace_back(
            tensor, Slice{tensor->stored, shard.box, tensor->dtype});
      }
    }
  }
  if (files.empty()) files["shard-00001-" + WeightsName().Shard(0, 1)];
  return files;
}

PlannedFile PlanFile(const std::string& name, Parts parts, const Metadata& metadata,
                     const Aliases& aliases, bool sharded) {
  // Widest elements first, so that every tensor is aligned for readers that map the file.
  std::ranges::sort(parts, {}, [](const auto& part) {
    return std::pair(-ElementBytes(part.second.dtype), part.first);
  });
  PlannedFile file{name, {.tensors = {}, .metadata = metadata}, {}};
  file.header.metadata.emplace("format", "pt");
  ShardPlaces placements;
  for (const auto& [tensor, slice] : parts) {
    file.header.tensors.push_back({tensor->key, slice.dtype, slice.box.sizes});
    file.slices.push_back(slice);
    if (sharded) placements[tensor->key] = {slice.box.offsets, tensor->stored->entry.shape};
    if (const auto found = aliases.find(tensor); found != aliases.end()) {
      for (const std::string& alias : found->second) file.header.metadata[alias] = tensor->key;
    }
  }
  if (sharded) PutShardPlaces(placements, file.header.metadata);
  return file;
}

}  // namespace

absl::StatusOr<ExportPlan> PlanExport(const Selection& selection, int world_size,
                                      const Metadata& metadata, const LayoutOptions& options) {
  ExportPlan plan{.files = {}, .left_out = {}, .notes = {}};
  Tensors tensors;
  for (const Selected& selected : selection.entries) {
    if (IsModuleVersions(selected.stored->entry)) continue;
    if (std::optional<std::string> reason = WhyLeftOut(selected, world_size)) {
      plan.left_out.push_back({selected.stored->entry.key, *std::move(reason)});
    } else {
      tensors.push_back(&selected);
    }
  }

  const Aliases aliases = DropTied(options, tensors);
  ASSIGN_OR_RETURN(const Groups groups, options.weight_map
                                            ? GroupByIndex(tensors, *options.weight_map, plan.notes)
                                            : GroupBySize(tensors, options));
  for (auto& [name, parts] :
       options.sharded ? ShardsByRank(groups, world_size) : WholeTensors(groups)) {
    plan.files.push_back(PlanFile(name, std::move(parts), metadata, aliases, options.sharded));
  }
  return plan;
}

bool FitsInSafetensors(const Selection& selection) {
  return std::ranges::all_of(selection.entries, [](const Selected& selected) {
    return IsModuleVersions(selected.stored->entry) || !WhyLeftOut(selected, /*world_size=*/1);
  });
}

absl::StatusOr<int64_t> ParseByteSize(std::string_view text) {
  static const std::map<std::string, double> kUnits = {
      {"", 1},      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  double number = 0;
  const char* rest = std::from_chars(text.begin(), text.end(), number).ptr;
  const auto unit =
      kUnits.find(absl::AsciiStrToLower(absl::StripAsciiWhitespace(std::string(rest, text.end()))));
  const double bytes = unit == kUnits.end() ? 0 : std::round(number * unit->second);
  if (bytes >= 1 && bytes < 0x1p63) return static_cast<int64_t>(bytes);
  return InvalidArgument("{} is not a size such as 5GB or 512MiB", Quote(text));
}

}  // namespace shardkeep::internal
