#include "client/cli/describe.h"

#include <fmt/core.h>

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/text.h"

namespace shardkeep::internal::cli {

std::string Count(int64_t count, std::string_view singular, std::string_view plural) {
  if (count == 1) return fmt::format("1 {}", singular);
  if (plural.empty()) return fmt::format("{} {}s", count, singular);
  return fmt::format("{} {}", count, plural);
}

std::string HumanDuration(absl::Duration duration) {
  const int64_t seconds = std::max<int64_t>(absl::ToInt64Seconds(duration), 0);
  for (const auto& [unit, length] : {std::pair('d', 86400), {'h', 3600}, {'m', 60}}) {
    if (seconds / length >= 2) return fmt::format("{}{}", seconds / length, unit);
  }
  return fmt::format("{}s", seconds);
}

std::string HumanTime(absl::Time time, absl::Time now) {
  return fmt::format("{} ({} ago)",
                     absl::FormatTime("%Y-%m-%d %H:%M:%S", time, absl::LocalTimeZone()),
                     HumanDuration(now - time));
}

std::string HumanLabels(const std::map<std::string, std::string>& labels) {
  std::string out;
  for (const auto& [name, value] : labels) {
    out += fmt::format("{}{}={}", out.empty() ? "" : " ", name, value);
  }
  return out;
}

std::string HumanTags(const CheckpointInfo& info) { return absl::StrJoin(info.tags, ", "); }

std::string HumanNotes(std::span<const std::string> notes) {
  std::string out;
  for (const std::string& note : notes) out += fmt::format("Note: {}.\n", Printable(note));
  return out;
}

std::string HumanType(const Entry& entry) {
  if (entry.kind != EntryKind::kTensor) return std::string(KindName(entry.kind));
  return fmt::format("{} {}", DTypeName(entry.dtype), ShapeToString(entry.shape));
}

}  // namespace shardkeep::internal::cli
