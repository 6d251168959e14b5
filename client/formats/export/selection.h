// Choosing what to export, under which keys and in which dtypes.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/client.h"

namespace shardkeep::internal {

struct SelectOptions {
  // Globs for the stored keys. Empty means all.
  std::vector<std::string> keys = {};
  // Removed from the keys that start with it.
  std::string strip_prefix = {};
  // For floating-point tensors, except quantized ones and their scales.
  std::optional<DType> dtype = {};
};

struct Selected {
  const StoredEntry* stored;
  std::string key;
  DType dtype;
  // The `key` of the first selected entry that shares this one's memory. Empty for that first one.
  std::string tied_to = {};
  // As FindQuantized has it. Such a tensor keeps its dtype.
  bool is_quantized = false;
};

struct Selection {
  // Tensors and values, in the checkpoint's order.
  std::vector<Selected> entries;
  // Attached files, which the options do not affect.
  std::vector<const StoredEntry*> files;
  std::vector<std::string> notes;
};

// Refuses a glob or a prefix that matches nothing, and a prefix whose removal makes two keys equal.
// The result points into `entries`.
absl::StatusOr<Selection> Select(std::span<const StoredEntry> entries,
                                 const SelectOptions& options);

// Sets each `tied_to` afresh, after keys have changed or gone.
void FindTies(std::vector<Selected>& entries);

// The selected entries whose stored keys start with `prefix`, under keys that have lost at least
// that much.
absl::StatusOr<Selection> Below(const Selection& selection, const std::string& prefix);

}  // namespace shardkeep::internal
