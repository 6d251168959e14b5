// Comparing two checkpoints.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/progress.h"
#include "shardkeep/client.h"

namespace shardkeep::internal {

enum class Change : uint8_t {
  kAdded,
  kRemoved,
  // Another shape, or no longer the same kind of entry.
  kReshaped,
  // The same shape in another dtype.
  kRetyped,
  // Other bytes.
  kChanged,
};

// Such as "added".
std::string_view ChangeName(Change change);

struct Difference {
  std::string key;
  // Whose copy differs, where ranks have their own.
  std::optional<int> rank;
  Change change;
  std::optional<Entry> before;
  std::optional<Entry> after;
  // With DiffOptions::values, for tensors of numbers: the largest |before - after|.
  std::optional<double> max_difference = {};
};

struct DiffOptions {
  // Globs. Empty means all keys.
  std::vector<std::string> keys = {};
  bool values = false;
  CallOptions call = {};
};

struct DiffReport {
  // RUN/NAME, never "latest".
  std::string before;
  std::string after;
  // By key, then rank.
  std::vector<Difference> differences;
  int64_t identical = 0;
  std::vector<std::string> notes = {};
};

// Compares the bytes themselves, in bounded memory, so how each was sharded plays no part.
absl::StatusOr<DiffReport> Diff(const Client& before_client, std::string_view before,
                                const Client& after_client, std::string_view after,
                                const DiffOptions& options, const Progress& progress = {});

}  // namespace shardkeep::internal
