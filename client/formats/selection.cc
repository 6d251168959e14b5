#include "client/formats/selection.h"

#include <algorithm>
#include <map>

#include "client/formats/key_filter.h"
#include "client/formats/paths.h"
#include "common/cast.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

absl::Status StripPrefix(const std::string& prefix, std::vector<Selected>& entries) {
  if (prefix.empty()) return absl::OkStatus();
  bool matched = false;
  std::map<std::string_view, std::string_view> stored_key_of;
  for (Selected& selected : entries) {
    const std::string& stored_key = selected.stored->entry.key;
    if (stored_key.starts_with(prefix) && stored_key != prefix) {
      selected.key.erase(0, prefix.size());
      matched = true;
      if (selected.key.starts_with('.') && !prefix.ends_with('.')) {
        return InvalidArgument("without the prefix, {} would start with a dot; strip {}",
                               Quote(stored_key), Quote(prefix + "."));
      }
    }
    const std::string_view other = stored_key_of.emplace(selected.key, stored_key).first->second;
    if (other != stored_key) {
      return InvalidArgument("without the prefix, {} and {} would be the same key", Quote(other),
                             Quote(stored_key));
    }
  }
  return matched ? absl::OkStatus() : InvalidArgument("no key starts with {}", Quote(prefix));
}

void ChangeDType(DType dtype, Selection& selection) {
  std::vector<std::string> packed;
  for (Selected& selected : selection.entries) {
    if (IsCastable(selected.dtype)) selected.dtype = dtype;
    if (selected.dtype == DType::kFloat4E2m1fnX2) packed.push_back(selected.key);
  }
  if (!packed.empty()) selection.notes.push_back("float4 is not converted: " + QuoteSome(packed));
}

void FindTies(std::vector<Selected>& entries) {
  std::map<std::string_view, std::string_view> first_of_group;
  for (Selected& selected : entries) {
    const Entry& entry = selected.stored->entry;
    const std::string_view group = entry.tied_to.empty() ? entry.key : entry.tied_to;
    const std::string_view first = first_of_group.emplace(group, selected.key).first->second;
    if (first != selected.key) selected.tied_to = first;
  }
}

}  // namespace

absl::StatusOr<Selection> Select(std::span<const StoredEntry> entries,
                                 const SelectOptions& options) {
  const KeyFilter filter(options.keys);
  RETURN_IF_ERROR(filter.CheckAllMatch(entries));
  Selection selection;
  std::vector<std::string> differing;
  for (const StoredEntry& stored : entries) {
    if (stored.entry.kind == EntryKind::kFile) {
      selection.files.push_back(&stored);
    } else if (filter.Picks(stored.entry.key)) {
      selection.entries.push_back({&stored, stored.entry.key, stored.entry.dtype});
    } else {
      continue;
    }
    if (stored.replicas_differ) differing.push_back(stored.entry.key);
  }
  if (!differing.empty()) {
    selection.notes.push_back("took the lowest rank's copy where ranks differed: " +
                              QuoteSome(differing));
  }
  RETURN_IF_ERROR(StripPrefix(options.strip_prefix, selection.entries));
  if (options.dtype) ChangeDType(*options.dtype, selection);
  FindTies(selection.entries);
  return selection;
}

}  // namespace shardkeep::internal
