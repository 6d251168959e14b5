#include "server/bucket/aws_profile.h"

#include <unistd.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/home.h"
#include "common/status.h"
#include "common/text.h"
#include "server/base/setting_lines.h"
#include "server/bucket/http.h"
#include "transport/credentials.h"

namespace shardkeep::server {
namespace {

using AwsSettings = std::map<std::string, std::string>;
// By their headers, with single spaces between the words.
using AwsSections = std::map<std::string, AwsSettings>;

absl::string_view WithoutComment(absl::string_view line) {
  if (absl::StartsWith(line, "credential_process")) return line;  // The shell reads the rest.
  for (const char* comment : {" #", "\t#", " ;", "\t;"}) line = line.substr(0, line.find(comment));
  return absl::StartsWith(line, ";") ? "" : absl::StripAsciiWhitespace(line);
}

std::string HeaderOf(absl::string_view line) {
  const absl::string_view inside = line.substr(1, line.find(']') - 1);
  return absl::StrJoin(absl::StrSplit(inside, absl::ByAnyChar(" \t\"'"), absl::SkipEmpty()), " ");
}

absl::StatusOr<AwsSections> ParseSections(std::string_view text) {
  ASSIGN_OR_RETURN(const std::vector<SettingLine> lines, SettingLines(text));
  AwsSections sections;
  AwsSettings* section = &sections[""];
  // A setting with no value holds those that are indented further under it.
  std::string parent;
  size_t parent_indent = 0;
  for (const SettingLine& whole : lines) {
    const absl::string_view line = WithoutComment(whole.text);
    if (line.empty()) continue;
    const std::pair<absl::string_view, absl::string_view> parts =
        absl::StrSplit(line, absl::MaxSplits(absl::ByAnyChar("=:"), 1));
    // A no-break space would hide a header, and so give one profile the keys of the next.
    if (line.find('=') == absl::string_view::npos) RETURN_IF_ERROR(CheckSpaces(std::string(line)));
    if (absl::StartsWith(line, "[")) {
      section = &sections[HeaderOf(line)];
      parent.clear();
      continue;
    }
    const std::string name = absl::AsciiStrToLower(absl::StripAsciiWhitespace(parts.first));
    const std::string value(absl::StripAsciiWhitespace(parts.second));
    if (whole.indent <= parent_indent) parent.clear();
    (*section)[parent + name] = value;
    if (parent.empty() && value.empty())
      std::tie(parent, parent_indent) = std::pair(name + ".", whole.indent);
  }
  return sections;
}

std::string AwsFile(const char* variable, const char* usual) {
  return ExpandHome(EnvironmentOr(variable, Environment("HOME") + usual));
}

absl::StatusOr<AwsSections> ReadSections(const std::string& path, std::string& doubt) {
  if (access(path.c_str(), R_OK) != 0) {
    if (access(path.c_str(), F_OK) == 0) doubt = "this user may not read " + Quote(path);
    return AwsSections();
  }
  ASSIGN_OR_RETURN(const std::string text, ReadCredentialFile(path));
  absl::StatusOr<AwsSections> sections = ParseSections(text);
  if (!sections.ok()) return Annotate(sections.status(), Quote(path));
  return sections;
}

}  // namespace

absl::StatusOr<AwsProfile> AwsProfile::Read() {
  const std::string config_path = AwsFile("AWS_CONFIG_FILE", "/.aws/config");
  const std::string keys_path = AwsFile("AWS_SHARED_CREDENTIALS_FILE", "/.aws/credentials");
  AwsProfile profile;
  ASSIGN_OR_RETURN(AwsSections config, ReadSections(config_path, profile.doubt_));
  ASSIGN_OR_RETURN(const AwsSections keys, ReadSections(keys_path, profile.doubt_));
  const std::string chosen = EnvironmentOr("AWS_PROFILE", Environment("AWS_DEFAULT_PROFILE"));
  profile.name_ = FirstGiven({chosen, "default"});
  profile.is_chosen_ = !chosen.empty();
  profile.places_ = Quote(keys_path) + " or " + Quote(config_path);

  // What is added first wins.
  bool exists = false;
  const auto add = [&](const AwsSections& file, const std::string& header,
                       const std::string& path) {
    const auto found = file.find(header);
    if (found == file.end()) return absl::OkStatus();
    exists = true;
    for (const auto& [name, value] : found->second) {
      RETURN_IF_ERROR(Annotate(CheckSpaces(name), Quote(path)));
      profile.settings_.emplace(name, value);
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(add(keys, profile.name_, keys_path));
  if (!profile["aws_access_key_id"].empty()) {
    // These keys come before a process, and another key's token would spoil them.
    profile.settings_["credential_process"].clear();
    profile.settings_.emplace("aws_session_token", "");
  }
  RETURN_IF_ERROR(add(config, "profile " + profile.name_, config_path));
  if (profile.name_ == "default") RETURN_IF_ERROR(add(config, "default", config_path));
  const std::string services = "services " + profile["services"];
  if (profile.doubt_.empty() && profile.is_chosen_ && !exists) {
    profile.doubt_ = fmt::format("there is no profile {} in {}", Quote(chosen), profile.places_);
  } else if (!profile["services"].empty() && !config.contains(services)) {
    profile.doubt_ =
        fmt::format("there is no section {} in {}", Quote(services), Quote(config_path));
  }
  for (const auto& [name, value] : config[services]) profile.settings_["services." + name] = value;
  return profile;
}

std::string AwsProfile::operator[](const std::string& setting) const {
  const auto found = settings_.find(setting);
  return found == settings_.end() ? "" : found->second;
}

std::string AwsProfile::EndpointOf(const std::string& service) const {
  const AwsProfile& own = *this;
  const std::string ignored =
      EnvironmentOr("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", own["ignore_configured_endpoint_urls"]);
  if (absl::EqualsIgnoreCase(ignored, "true")) return "";
  const std::string variable = "AWS_ENDPOINT_URL_" + absl::AsciiStrToUpper(service);
  return FirstGiven({Environment(variable.c_str()), Environment("AWS_ENDPOINT_URL"),
                     own["services." + service + ".endpoint_url"], own["endpoint_url"]});
}

std::string AwsDomainOf(const std::string& region) {
  if (region.starts_with("eusc-")) return "amazonaws.eu";
  return region.starts_with("cn-") ? "amazonaws.com.cn" : "amazonaws.com";
}

}  // namespace shardkeep::server
