#include "client/formats/key_filter.h"

#include <algorithm>

#include "client/formats/paths.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {

KeyFilter::KeyFilter(std::span<const std::string> globs) {
  for (const std::string& glob : globs) {
    const bool is_new = literals_.insert(glob).second;
    if (is_new && glob.find_first_of("*?[") != std::string::npos) patterns_.push_back(glob);
  }
}

void KeyFilter::ForEachMatch(std::string_view key,
                             absl::FunctionRef<void(std::string_view)> visit) const {
  for (size_t end = 0; end <= key.size(); ++end) {
    if (end < key.size() && key[end] != '.') continue;
    const auto found = literals_.find(absl::string_view(key.data(), key.size()).substr(0, end));
    if (found != literals_.end()) visit(*found);
  }
  const std::string text(key);
  for (const std::string& glob : patterns_) {
    if (MatchesGlob(glob, text) || MatchesGlob(glob + ".*", text)) visit(glob);
  }
}

bool KeyFilter::Picks(std::string_view key) const {
  if (literals_.empty()) return true;
  bool picked = false;
  ForEachMatch(key, [&](std::string_view) { picked = true; });
  return picked;
}

std::vector<std::string> KeyFilter::Unmatched(std::span<const std::string_view> keys) const {
  absl::flat_hash_set<std::string_view> left(literals_.begin(), literals_.end());
  for (size_t i = 0; i < keys.size() && !left.empty(); ++i) {
    ForEachMatch(keys[i], [&](std::string_view glob) { left.erase(glob); });
  }
  std::vector<std::string> sorted(left.begin(), left.end());
  std::ranges::sort(sorted);
  return sorted;
}

absl::Status KeyFilter::CheckAllMatch(std::span<const StoredEntry> entries,
                                      std::span<const StoredEntry> more_entries) const {
  std::vector<std::string_view> keys;
  for (const std::span<const StoredEntry> list : {entries, more_entries}) {
    for (const StoredEntry& stored : list) keys.emplace_back(stored.entry.key);
  }
  const std::vector<std::string> unmatched = Unmatched(keys);
  if (unmatched.empty()) return absl::OkStatus();
  return InvalidArgument("no key matches {}", Quote(unmatched.front()));
}

}  // namespace shardkeep::internal
