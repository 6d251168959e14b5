#include "server/access/tokens.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/digest.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"
#include "server/base/setting_lines.h"

namespace shardkeep::server {
namespace {

constexpr std::array<std::string_view, 3> kRightNames = {"read", "write", "admin"};
constexpr char kBadRight[] = "the right must be read, write or admin";

std::string TakeWord(absl::string_view& line) {
  const absl::string_view word = line.substr(0, line.find_first_of(" \t"));
  line = absl::StripAsciiWhitespace(line.substr(word.size()));
  return std::string(word);
}

absl::StatusOr<Grant> ParseGrant(absl::string_view line) {
  RETURN_IF_ERROR(CheckSpaces({line.data(), line.size()}));
  Grant grant{.name = TakeWord(line)};
  const std::string hash = absl::AsciiStrToLower(TakeWord(line));
  const std::string right = absl::AsciiStrToLower(TakeWord(line));
  if (line.empty()) return InvalidArgument("expected NAME sha256:HEX RIGHT PROJECTS");

  absl::string_view hex = hash;
  if (!absl::ConsumePrefix(&hex, "sha256:") || hex.size() != 64 ||
      !std::ranges::all_of(hex, absl::ascii_isxdigit)) {
    return InvalidArgument("the second word must be the token's hash: sha256: and 64 hex digits");
  }
  grant.token_sha256 = FromHex(std::string(hex));

  const auto* known = std::ranges::find(kRightNames, right);
  if (known == kRightNames.end()) return InvalidArgument(kBadRight);
  grant.right = static_cast<Right>(known - kRightNames.begin());

  if (line == "*") return grant;
  for (const absl::string_view listed : absl::StrSplit(line, ',')) {
    const std::string project(absl::StripAsciiWhitespace(listed));
    if (!ValidateProject(project).ok() || project.find_first_of("*#") != std::string::npos) {
      return InvalidArgument(
          "the projects must be * alone, or names with commas between and no *, # or /");
    }
    grant.projects.insert(project);
  }
  return grant;
}

}  // namespace

std::string_view RightName(Right right) { return kRightNames.at(static_cast<size_t>(right)); }

absl::StatusOr<std::vector<Grant>> ParseTokenFile(std::string_view text) {
  ASSIGN_OR_RETURN(const std::vector<SettingLine> lines, SettingLines(text));
  std::vector<Grant> grants;
  for (const auto& [number, line, indent] : lines) {
    absl::StatusOr<Grant> grant = ParseGrant(line);
    if (!grant.ok()) return Annotate(grant.status(), fmt::format("line {}", number));
    grants.push_back(*std::move(grant));
  }
  return grants;
}

absl::StatusOr<NewToken> MakeToken(std::string_view name, std::string_view right,
                                   std::string_view projects) {
  if (name.empty() || name.front() == '#' || !std::ranges::all_of(name, absl::ascii_isgraph)) {
    return InvalidArgument("a token's name must be one word of ASCII, not {}", Quote(name));
  }
  if (right.empty() || !std::ranges::all_of(right, absl::ascii_isalpha))
    return InvalidArgument(kBadRight);
  NewToken made{.token = "sk-"};
  for (int i = 0; i < 4; ++i) made.token += Hex(BigEndian(RandomId()));
  made.line = fmt::format("{} sha256:{} {} {}", name, Hex(Sha256(made.token)), right, projects);
  RETURN_IF_ERROR(ParseGrant(made.line).status());
  return made;
}

}  // namespace shardkeep::server
