#include "server/base/setting_lines.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/status.h"

namespace shardkeep::server {

absl::StatusOr<std::vector<SettingLine>> SettingLines(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) return InvalidArgument("it is not UTF-8 text");
  const std::string plain = absl::StrReplaceAll(
      absl::StripPrefix({text.data(), text.size()}, "\xEF\xBB\xBF"), {{"\r\n", "\n"}});
  std::vector<SettingLine> lines;
  int number = 0;
  for (absl::string_view line : absl::StrSplit(plain, absl::ByAnyChar("\r\n"))) {
    ++number;
    const size_t indent = line.find_first_not_of(" \t");
    line = absl::StripAsciiWhitespace(line);
    if (!line.empty() && line.front() != '#') lines.push_back({number, std::string(line), indent});
  }
  return lines;
}

absl::Status CheckSpaces(std::string_view setting) {
  if (setting.find("\u00A0") == std::string_view::npos) return absl::OkStatus();
  return InvalidArgument("it has a no-break space; type an ordinary one");
}

}  // namespace shardkeep::server
