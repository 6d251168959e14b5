#include "server/bucket/aws_keys.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/status.h"
#include "common/text.h"
#include "server/base/logging.h"
#include "server/base/setting_lines.h"
#include "transport/credentials.h"

namespace shardkeep::server {
namespace {

// How often a file is read again, and a failed renewal is tried again.
constexpr absl::Duration kRefresh = absl::Seconds(10);

std::string EnvironmentOr(const char* name, const std::string& otherwise) {
  const std::string value = Environment(name);
  return value.empty() ? otherwise : value;
}

// They go into headers.
absl::StatusOr<AwsKeys> Checked(AwsKeys keys, std::string_view source) {
  if (keys.id.empty() || keys.secret.empty()) {
    return InvalidArgument("{} lacks {}", source,
                           keys.id.empty() ? "AWS_ACCESS_KEY_ID" : "AWS_SECRET_ACCESS_KEY");
  }
  const auto is_plain = [](char c) { return absl::ascii_isgraph(c) && c != '"' && c != '\''; };
  if (std::ranges::all_of(keys.id + keys.secret + keys.session_token, is_plain)) return keys;
  return InvalidArgument("{} has a key with spaces, quotes or other than ASCII in it", source);
}

}  // namespace

absl::StatusOr<AwsKeys> ParseAwsProfile(std::string_view text, std::string_view profile) {
  ASSIGN_OR_RETURN(const std::vector<SettingLine> lines, SettingLines(text));
  std::map<std::string, std::map<std::string, std::string>, std::less<>> profiles;
  std::string section;
  for (const SettingLine& whole : lines) {
    absl::string_view line = whole.text;
    for (const char* comment : {" #", "\t#", " ;", "\t;"})
      line = line.substr(0, line.find(comment));
    line = absl::StripAsciiWhitespace(line);
    if (absl::StartsWith(line, ";")) continue;
    // A no-break space would hide a header, and so give one profile the keys of the next.
    if (!absl::StrContains(line, '=')) RETURN_IF_ERROR(CheckSpaces(std::string(line)));
    if (absl::ConsumePrefix(&line, "[")) {
      section = std::string(absl::StripAsciiWhitespace(line.substr(0, line.find(']'))));
      continue;
    }
    const std::pair<absl::string_view, absl::string_view> setting =
        absl::StrSplit(line, absl::MaxSplits('=', 1));
    if (section == profile) RETURN_IF_ERROR(CheckSpaces(std::string(setting.first)));
    profiles[section][absl::AsciiStrToLower(absl::StripAsciiWhitespace(setting.first))] =
        std::string(absl::StripAsciiWhitespace(setting.second));
  }
  const auto found = profiles.find(profile);
  if (found == profiles.end()) return InvalidArgument("it has no profile {}", Quote(profile));
  auto& settings = found->second;
  return Checked({settings["aws_access_key_id"], settings["aws_secret_access_key"],
                  settings["aws_session_token"]},
                 "profile " + Quote(profile));
}

absl::StatusOr<AwsKeys> AwsKeySource::Get() {
  {
    const MutexLock lock(mu_);
    if (absl::Now() < std::min(renew_at_, keys_.expiry)) return keys_;
    renew_at_ =
        absl::InfiniteFuture();  // Others use the keys at hand while this thread renews them.
  }
  absl::StatusOr<AwsKeys> fetched = Fetch();
  const MutexLock lock(mu_);
  const absl::Time now = absl::Now();
  renew_at_ = now + kRefresh;
  if (fetched.ok()) {
    keys_ = *std::move(fetched);
    if (keys_.expiry != absl::InfiniteFuture()) renew_at_ = now + (keys_.expiry - now) / 2;
  } else if (now < keys_.expiry) {
    Log(Level::kWarning, "cannot renew the AWS credentials", {{"error", fetched.status()}});
  } else {
    return fetched.status();
  }
  return keys_;
}

absl::StatusOr<AwsKeys> AwsKeySource::Fetch() {
  const AwsKeys given{Environment("AWS_ACCESS_KEY_ID"), Environment("AWS_SECRET_ACCESS_KEY"),
                      Environment("AWS_SESSION_TOKEN")};
  if (!given.id.empty() || !given.secret.empty()) return Checked(given, "the environment");
  if (const std::string file = Environment("AWS_WEB_IDENTITY_TOKEN_FILE"); !file.empty()) {
    return AssumeRole(file);
  }
  const std::string path =
      EnvironmentOr("AWS_SHARED_CREDENTIALS_FILE", Environment("HOME") + "/.aws/credentials");
  const absl::StatusOr<std::string> text = ReadCredentialFile(path);
  absl::StatusOr<AwsKeys> keys =
      text.ok() ? ParseAwsProfile(*text, EnvironmentOr("AWS_PROFILE", "default")) : text.status();
  if (keys.ok()) return keys;
  return InvalidArgument(
      "there are no credentials in AWS_ACCESS_KEY_ID, AWS_WEB_IDENTITY_TOKEN_FILE or {}: {}",
      Quote(path), Message(keys.status()));
}

absl::StatusOr<AwsKeys> AwsKeySource::AssumeRole(const std::string& token_file) {
  const std::string role = Environment("AWS_ROLE_ARN");
  if (role.empty()) return InvalidArgument("AWS_WEB_IDENTITY_TOKEN_FILE needs AWS_ROLE_ARN too");
  ASSIGN_OR_RETURN(std::string token, ReadCredentialFile(token_file));
  absl::StripAsciiWhitespace(&token);
  const std::string form = fmt::format(
      "Action=AssumeRoleWithWebIdentity&Version=2011-06-15&RoleArn={}&RoleSessionName={}"
      "&WebIdentityToken={}",
      UrlEscape(role), UrlEscape(EnvironmentOr("AWS_ROLE_SESSION_NAME", "shardkeep")),
      UrlEscape(token));
  const absl::StatusOr<HttpResponse> response =
      http_.Perform({.method = "POST",
                     .url = EnvironmentOr("AWS_ENDPOINT_URL_STS",
                                          fmt::format("https://sts.{}.amazonaws.com/", region_)),
                     .headers = {"content-type: application/x-www-form-urlencoded"},
                     .body = HttpBody::Of(form)});
  if (!response.ok()) return Annotate(response.status(), "cannot reach STS");
  if (!response->ok()) {
    const std::string code = response->XmlText("ErrorResponse/Error/Code");
    const bool passing =
        response->code >= 500 || code == "Throttling" || code == "IDPCommunicationError";
    return Error(passing ? absl::StatusCode::kUnavailable : absl::StatusCode::kPermissionDenied,
                 "STS refused the web identity: {} {} {}", response->code, Printable(code),
                 Quote(response->XmlText("ErrorResponse/Error/Message")));
  }
  const auto field = [&](const std::string& name) {
    const std::string parent =
        "AssumeRoleWithWebIdentityResponse/AssumeRoleWithWebIdentityResult/Credentials/";
    return response->XmlText((parent + name).c_str());
  };
  AwsKeys keys{field("AccessKeyId"), field("SecretAccessKey"), field("SessionToken")};
  if (!absl::ParseTime(absl::RFC3339_full, field("Expiration"), &keys.expiry, nullptr)) {
    return InvalidArgument("the answer of STS has no expiration");
  }
  return Checked(std::move(keys), "the answer of STS");
}

}  // namespace shardkeep::server
