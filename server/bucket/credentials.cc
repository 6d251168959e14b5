#include "server/bucket/credentials.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "common/status.h"
#include "common/text.h"
#include "server/base/logging.h"
#include "server/bucket/aws_profile.h"
#include "server/bucket/credential_services.h"

namespace shardkeep::server {
namespace {

// How often a file is read again, and a failed renewal is tried again.
constexpr absl::Duration kRefresh = absl::Seconds(10);

// They go into headers. Errors name `source`, and never hold a secret.
absl::StatusOr<Credentials> From(const std::string& source, absl::StatusOr<Credentials> found,
                                 bool is_bearer = false) {
  if (!found.ok()) return Annotate(found.status(), source);
  if (is_bearer && found->token.empty()) return InvalidArgument("{} gave no token", source);
  if (!is_bearer && (found->id.empty() || found->secret.empty())) {
    return InvalidArgument("{} lacks {}", source,
                           found->id.empty() ? "AWS_ACCESS_KEY_ID" : "AWS_SECRET_ACCESS_KEY");
  }
  const auto is_plain = [](char c) { return absl::ascii_isgraph(c) && c != '"' && c != '\''; };
  if (!std::ranges::all_of(found->id + found->secret + found->token, is_plain)) {
    return InvalidArgument("{} has a key with spaces, quotes or other than ASCII in it", source);
  }
  if (found->expiry <= absl::Now()) {
    return Error(absl::StatusCode::kUnavailable, "{} gave keys that have expired", source);
  }
  found->source = source;
  return found;
}

// The setting by which a profile takes on another identity, if it has one.
std::string_view UnsupportedSettingOf(const AwsProfile& profile) {
  for (const char* setting : {"role_arn", "sso_session", "sso_start_url", "login_session"}) {
    if (!profile[setting].empty()) return setting;
  }
  return {};
}

// Nothing if it leaves the credentials to the machine.
std::optional<absl::StatusOr<Credentials>> FromProfile(const AwsProfile& profile) {
  const std::string source = "profile " + Quote(profile.name());
  const std::string_view unsupported = UnsupportedSettingOf(profile);
  const std::string command = profile["credential_process"];
  const Credentials keys{profile["aws_access_key_id"], profile["aws_secret_access_key"],
                         profile["aws_session_token"]};
  if (command.empty() && !(keys.id + keys.secret).empty()) {
    absl::StatusOr<Credentials> found = From(source, keys);
    if (found.ok() && !unsupported.empty()) {
      found->warning = fmt::format("the keys of {} are used as they are, and its {} is not", source,
                                   unsupported);
    }
    return found;
  }
  // Going on to the machine's own role would act as somebody else.
  if (!unsupported.empty()) {
    return InvalidArgument(
        "{} has {}, which is not supported; use a profile whose credential_process is "
        "'aws configure export-credentials --format process --profile NAME'",
        source, unsupported);
  }
  if (!command.empty()) {
    return From("the credential_process of " + source, RunCredentialProcess(command));
  }
  if (profile.doubt().empty()) return std::nullopt;
  return InvalidArgument("{}", profile.doubt());
}

bool MayAskTheMachine() {
  return !absl::EqualsIgnoreCase(Environment("AWS_EC2_METADATA_DISABLED"), "true");
}

absl::Status NoCredentials(std::string_view places, const absl::Status& last) {
  if (absl::IsUnavailable(last)) return last;
  return InvalidArgument("there are no credentials in AWS_ACCESS_KEY_ID, {}: {}", places,
                         Message(last));
}

absl::StatusOr<Credentials> FromGoogleMachine(Http& http) {
  const bool may_ask = MayAskTheMachine() || !Environment("GCE_METADATA_HOST").empty();
  absl::StatusOr<Credentials> found =
      may_ask ? From("Google's metadata server", AskGoogleMetadata(http), /*is_bearer=*/true)
              : InvalidArgument("AWS_EC2_METADATA_DISABLED is set");
  if (found.ok()) return found;
  return NoCredentials(
      "AWS_PROFILE or a workload identity, and GOOGLE_APPLICATION_CREDENTIALS is not read",
      found.status());
}

absl::StatusOr<Credentials> FromAwsMachine(Http& http, const AwsProfile& profile) {
  if (const std::string url = ContainerCredentialsUrl(); !url.empty()) {
    return From("the container's credentials", AskContainerAgent(http, url));
  }
  absl::StatusOr<Credentials> found = MayAskTheMachine()
                                          ? From("the instance's role", AskInstanceMetadata(http))
                                          : InvalidArgument("AWS_EC2_METADATA_DISABLED is set");
  if (found.ok()) return found;
  return NoCredentials(
      fmt::format("AWS_WEB_IDENTITY_TOKEN_FILE, {}, a container or an instance", profile.places()),
      found.status());
}

}  // namespace

absl::StatusOr<Credentials> CredentialChain::Get() {
  {
    const MutexLock lock(mu_);
    if (absl::Now() < std::min(renew_at_, held_.expiry)) return held_;
    renew_at_ = absl::InfiniteFuture();  // Others use those at hand while this thread renews them.
  }
  absl::StatusOr<Credentials> fetched = Fetch();
  const MutexLock lock(mu_);
  const absl::Time now = absl::Now();
  renew_at_ = now + kRefresh;
  if (fetched.ok()) {
    if (fetched->warning != held_.warning && !fetched->warning.empty()) {
      Log(Level::kWarning, fetched->warning);
    }
    held_ = *std::move(fetched);
    if (held_.expiry != absl::InfiniteFuture()) renew_at_ = now + (held_.expiry - now) / 2;
  } else if (now < held_.expiry) {
    Log(Level::kWarning, "cannot renew the bucket's credentials", {{"error", fetched.status()}});
  } else {
    return fetched.status();
  }
  return held_;
}

absl::StatusOr<Credentials> CredentialChain::Fetch() {
  const Credentials given{Environment("AWS_ACCESS_KEY_ID"), Environment("AWS_SECRET_ACCESS_KEY"),
                          Environment("AWS_SESSION_TOKEN")};
  if (!given.id.empty() || !given.secret.empty()) return From("the environment", given);
  ASSIGN_OR_RETURN(const AwsProfile profile, AwsProfile::Read());
  const std::string token_file = Environment("AWS_WEB_IDENTITY_TOKEN_FILE");
  if (!address_.is_google && !token_file.empty()) {
    const std::string& region = address_.region;
    const std::string sts =
        FirstGiven({profile.EndpointOf("sts"),
                    fmt::format("https://sts.{}.{}/", region, AwsDomainOf(region))});
    return From("the web identity", AssumeRoleWithWebIdentity(http_, sts, token_file));
  }
  // The default profile is likely to be for AWS.
  if (!address_.is_google || profile.is_chosen()) {
    if (auto found = FromProfile(profile)) {
      uses_profile_ = true;
      return *std::move(found);
    }
  }
  // A file that is being rewritten must not turn the server into the machine's role.
  if (uses_profile_) return InvalidArgument("profile {} has no keys now", Quote(profile.name()));
  return address_.is_google ? FromGoogleMachine(http_) : FromAwsMachine(http_, profile);
}

void CredentialChain::RenewEarly(const Credentials& refused) {
  const MutexLock lock(mu_);
  const bool is_renewing = renew_at_ == absl::InfiniteFuture();
  if (!is_renewing && held_.token == refused.token) renew_at_ = absl::InfinitePast();
}

}  // namespace shardkeep::server
