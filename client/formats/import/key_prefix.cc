#include "client/formats/import/key_prefix.h"

#include <vector>

#include "absl/strings/str_split.h"
#include "client/formats/json.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {

absl::Status AddKeyPrefix(const std::string& prefix, std::span<SaveEntry> state) {
  if (prefix.empty()) return absl::OkStatus();
  if (Printable(prefix) != prefix) {
    return InvalidArgument("the prefix {} has a control character or is not UTF-8", Quote(prefix));
  }
  std::vector<std::string> names = absl::StrSplit(prefix, '.');
  // What follows the last dot joins the state's own first name, as the start of a JSON string.
  std::string joined = Json(names.back()).Compact();
  joined.pop_back();
  names.pop_back();
  std::string dicts;
  for (const std::string& name : names) dicts += Json(name).Compact() + R"(,"dict",)";

  for (auto& [entry, shards] : state) {
    if (entry.nesting.empty()) {
      if (!dicts.empty()) entry.nesting = "[" + dicts.substr(0, dicts.size() - 1) + "]";
    } else if (entry.nesting.starts_with("[\"")) {
      entry.nesting.replace(1, 1, dicts + joined);
    } else if (prefix.ends_with('.')) {
      entry.nesting.insert(1, dicts);
    } else {
      return InvalidArgument("the first name in {} is not text, so the prefix must end in a dot",
                             Quote(entry.key));
    }
    entry.key.insert(0, prefix);
    if (!entry.tied_to.empty()) entry.tied_to.insert(0, prefix);
  }
  return absl::OkStatus();
}

}  // namespace shardkeep::internal
