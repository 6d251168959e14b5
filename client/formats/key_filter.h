// The keys that a list of globs picks, for every command and every Python call.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "shardkeep/client.h"

namespace shardkeep::internal {

// A glob picks the keys that it matches and all keys below them, as "model" picks "model.bias".
class KeyFilter {
 public:
  // With no globs it picks every key.
  explicit KeyFilter(std::span<const std::string> globs);

  bool Picks(std::string_view key) const;

  // The globs that pick none of `keys`, sorted.
  std::vector<std::string> Unmatched(std::span<const std::string_view> keys) const;

  // That each glob picks one of the entries, since one that does not is probably a mistake.
  absl::Status CheckAllMatch(std::span<const StoredEntry> entries,
                             std::span<const StoredEntry> more_entries = {}) const;

 private:
  void ForEachMatch(std::string_view key, absl::FunctionRef<void(std::string_view)> visit) const;

  // Every glob, since a key may itself contain a glob's special characters.
  absl::flat_hash_set<std::string> literals_;
  std::vector<std::string> patterns_;
};

}  // namespace shardkeep::internal
