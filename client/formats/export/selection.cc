#include "client/formats/export/selection.h"

#include <algorithm>
#include <map>

#include "client/formats/export/quantized.h"
#include "client/formats/key_filter.h"
#include "client/formats/original.h"
#include "client/formats/paths.h"
#include "common/cast.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

absl::Status CheckKeysDiffer(const std::vector<Selected>& entries) {
  std::map<std::string_view, std::string_view> stored_key_of;
  for (const Selected& selected : entries) {
    const std::string& stored_key = selected.stored->entry.key;
    const std::string_view other = stored_key_of.emplace(selected.key, stored_key).first->second;
    if (other != stored_key) {
      return InvalidArgument("without the prefix, {} and {} would be the same key", Quote(other),
                             Quote(stored_key));
    }
  }
  return absl::OkStatus();
}

absl::Status StripPrefix(const std::string& prefix, std::vector<Selected>& entries) {
  if (prefix.empty()) return absl::OkStatus();
  bool matched = false;
  for (Selected& selected : entries) {
    const std::string& stored_key = selected.stored->entry.key;
    if (!stored_key.starts_with(prefix) || stored_key == prefix) continue;
    selected.key.erase(0, prefix.size());
    matched = true;
    if (selected.key.starts_with('.') && !prefix.ends_with('.')) {
      return InvalidArgument("without the prefix, {} would start with a dot; strip {}",
                             Quote(stored_key), Quote(prefix + "."));
    }
  }
  return matched ? CheckKeysDiffer(entries)
                 : InvalidArgument("no key starts with {}", Quote(prefix));
}

void ChangeDType(DType dtype, Selection& selection) {
  std::vector<std::string> quantized;
  std::vector<std::string> packed;
  bool spared_any = false;  // Nobody expects integers to be converted.
  for (Selected& selected : selection.entries) {
    if (selected.is_quantized) {
      quantized.push_back(selected.key);
      spared_any |= IsCastable(selected.dtype) || selected.dtype == DType::kFloat4E2m1fnX2;
    } else if (IsCastable(selected.dtype)) {
      selected.dtype = dtype;
    } else if (selected.dtype == DType::kFloat4E2m1fnX2) {
      packed.push_back(selected.key);
    }
  }
  if (spared_any) {
    selection.notes.push_back("scaled or quantized weights, and their scales, are not converted: " +
                              QuoteSome(quantized));
  }
  if (!packed.empty()) selection.notes.push_back("float4 is not converted: " + QuoteSome(packed));
}

}  // namespace

void FindTies(std::vector<Selected>& entries) {
  std::map<std::string_view, std::string_view> first_of_group;
  for (Selected& selected : entries) {
    const Entry& entry = selected.stored->entry;
    const std::string_view group = entry.tied_to.empty() ? entry.key : entry.tied_to;
    const std::string_view first = first_of_group.emplace(group, selected.key).first->second;
    selected.tied_to = first == selected.key ? "" : first;
  }
}

absl::StatusOr<Selection> Select(std::span<const StoredEntry> entries,
                                 const SelectOptions& options) {
  const KeyFilter filter(options.keys);
  RETURN_IF_ERROR(filter.CheckAllMatch(entries));
  Selection selection;
  std::vector<std::string> differing;
  // Among all entries, because a weight is no less scaled when its scale is not selected.
  const absl::flat_hash_set<std::string_view> quantized = FindQuantized(entries);
  for (const StoredEntry& stored : entries) {
    if (IsRecord(stored.entry)) continue;
    if (stored.entry.kind == EntryKind::kFile) {
      selection.files.push_back(&stored);
    } else if (filter.Picks(stored.entry.key)) {
      selection.entries.push_back({.stored = &stored,
                                   .key = stored.entry.key,
                                   .dtype = stored.entry.dtype,
                                   .is_quantized = quantized.contains(stored.entry.key)});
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

absl::StatusOr<Selection> Below(const Selection& selection, const std::string& prefix) {
  Selection below;
  for (const Selected& selected : selection.entries) {
    const std::string& stored_key = selected.stored->entry.key;
    if (!stored_key.starts_with(prefix)) continue;
    std::string& key = below.entries.emplace_back(selected).key;
    if (key.size() > stored_key.size() - prefix.size()) key = stored_key.substr(prefix.size());
  }
  if (prefix.empty()) return below;
  RETURN_IF_ERROR(CheckKeysDiffer(below.entries));
  FindTies(below.entries);
  return below;
}

}  // namespace shardkeep::internal
