#include "client/formats/export/exported_model.h"

#include <algorithm>
#include <map>

#include "common/status.h"

namespace shardkeep::internal {
namespace {

bool IsWholeAndUnchanged(const Selection& selection, const std::string& prefix,
                         std::span<const StoredEntry> entries) {
  const auto is_own = [&](const StoredEntry& stored) {
    return stored.entry.kind != EntryKind::kFile && stored.entry.key.starts_with(prefix);
  };
  const auto is_same = [&](const Selected& selected) {
    const Entry& entry = selected.stored->entry;
    return selected.dtype == entry.dtype && prefix.size() + selected.key.size() == entry.key.size();
  };
  return std::ranges::count_if(entries, is_own) == std::ssize(selection.entries) &&
         std::ranges::all_of(selection.entries, is_same);
}

}  // namespace

std::optional<WeightsName> ExportedModel::OriginalName() const {
  if (!was(Packing::kSafetensors) && !was(Packing::kTorch)) return std::nullopt;
  return WeightsName::Parse(original->files.back().name);
}

WeightMap ExportedModel::OriginalWeightMap() const {
  std::map<std::string_view, std::string_view> file_of;
  for (const OriginalFile& file : original->files) {
    for (const Stretch& stretch : file.stretches) file_of.emplace(stretch.key, file.name);
  }
  WeightMap weight_map;
  for (const Selected& selected : selection.entries) {
    const Entry& entry = selected.stored->entry;
    if (!entry.tied_to.empty() && !selected.tied_to.empty()) continue;
    const auto found = file_of.find(entry.tied_to.empty() ? entry.key : entry.tied_to);
    // An empty tensor has no bytes by which to have been found.
    weight_map[selected.key] =
        found == file_of.end() ? std::string_view(original->files.front().name) : found->second;
  }
  return weight_map;
}

absl::StatusOr<std::vector<ExportedModel>> DivideAmongModels(const Selection& selection,
                                                             const OriginalFolder& original,
                                                             std::span<const StoredEntry> entries) {
  ASSIGN_OR_RETURN(OriginalSlices slices, InFile(kOriginalFile, SliceOriginal(original, entries)));
  std::vector<ExportedModel> models;
  size_t claimed = 0;
  for (size_t i = 0; i < original.models.size(); ++i) {
    const std::string& prefix = original.models[i].prefix;
    ExportedModel model{&original.models[i], std::move(slices[i])};
    ASSIGN_OR_RETURN(model.selection, Below(selection, prefix));
    model.is_unchanged = IsWholeAndUnchanged(model.selection, prefix, entries);
    claimed += model.selection.entries.size();
    if (model.is_unchanged || !model.selection.entries.empty()) models.push_back(std::move(model));
  }
  if (claimed == selection.entries.size()) return models;
  return InFile(kOriginalFile, InvalidArgument("does not describe this checkpoint's keys"));
}

}  // namespace shardkeep::internal
