#include "server/bucket/credential_services.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/limits.h"
#include "common/listen_address.h"
#include "common/owned_fd.h"
#include "common/status.h"
#include "common/text.h"
#include "transport/credentials.h"

namespace shardkeep::server {
namespace {

constexpr absl::Duration kProcessTimeout = absl::Minutes(1);
constexpr size_t kMaxProcessBytes = 1 * kMiB;
// A process whose keys state no expiry is run again after half of this.
constexpr absl::Duration kAssumedLife = absl::Minutes(30);
// Most machines have no metadata service, so its silence is not worth waiting out.
constexpr absl::StatusCode kNoSuchMachine = absl::StatusCode::kNotFound;

// Anything but an object becomes an empty one, whose missing fields are then named.
nlohmann::json ObjectIn(const std::string& text) {
  nlohmann::json json = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  return json.is_object() ? json : nlohmann::json::object();
}

std::string TextField(const nlohmann::json& json, const char* name) {
  const auto found = json.find(name);
  return found != json.end() && found->is_string() ? found->get<std::string>() : "";
}

absl::StatusOr<Credentials> Expiring(Credentials keys, std::string expiration) {
  std::ranges::replace(expiration, ' ', 'T');  // As Python prints a time.
  if (absl::ParseTime(absl::RFC3339_full, expiration, &keys.expiry, nullptr)) return keys;
  return InvalidArgument("the answer has no expiration in the form 2030-01-31T23:59:00Z");
}

// Containers' agents and instances give the same.
absl::StatusOr<Credentials> KeysOfRole(const std::string& text) {
  const nlohmann::json json = ObjectIn(text);
  return Expiring({TextField(json, "AccessKeyId"), TextField(json, "SecretAccessKey"),
                   TextField(json, "Token")},
                  TextField(json, "Expiration"));
}

// The body of the answer from a service on this machine. If none comes, the code is `if_silent`.
absl::StatusOr<std::string> AskLocally(
    Http& http, HttpRequest request, absl::StatusCode if_silent = absl::StatusCode::kUnavailable) {
  request.is_local = true;
  absl::StatusOr<HttpResponse> answered = http.Perform(request);
  if (!answered.ok()) return absl::Status(if_silent, answered.status().message());
  HttpResponse& response = *answered;
  if (response.ok()) return std::move(response.body);
  const bool passing = response.code >= 500 || response.code == 429;
  return Error(passing ? absl::StatusCode::kUnavailable : absl::StatusCode::kPermissionDenied,
               "{} answered HTTP {}", Quote(request.url), response.code);
}

// As AWS's own libraries have it, so that a token is not sent across a network in the clear.
bool IsSafeForTokens(absl::string_view url) {
  if (!absl::ConsumePrefix(&url, "http://")) return absl::ConsumePrefix(&url, "https://");
  const std::string authority(url.substr(0, url.find('/')));
  const ListenAddress address = ListenAddress::Parse(authority).value_or(ListenAddress{authority});
  return address.IsLoopback() || address.host == "169.254.170.2" ||
         address.host == "169.254.170.23" || address.host == "[fd00:ec2::23]";
}

// A shell in a process group of its own, which writes to `out`.
absl::StatusOr<pid_t> StartShell(std::string command, const OwnedFd& out) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, out.number(), STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t none;  // The server's threads block some.
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
  std::string shell = "/bin/sh";
  std::string flag = "-c";
  const std::array<char*, 4> words = {shell.data(), flag.data(), command.data(), nullptr};
  pid_t child = 0;
  const int error = posix_spawn(&child, shell.c_str(), &files, &attributes, words.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error == 0) return child;
  return Error(absl::StatusCode::kUnavailable, "cannot run it: {}",
               std::generic_category().message(error));
}

absl::StatusOr<std::string> OutputOf(const std::string& command) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return absl::UnavailableError("cannot make a pipe");
  const OwnedFd ours(ends[0]);
  ASSIGN_OR_RETURN(const pid_t child, StartShell(command, OwnedFd(ends[1])));
  const absl::Time deadline = absl::Now() + kProcessTimeout;
  std::string output;
  int status = 0;
  for (bool has_ended = false; absl::Now() < deadline && output.size() < kMaxProcessBytes;) {
    has_ended = has_ended || waitpid(child, &status, WNOHANG) == child;
    pollfd readable{.fd = ours.number(), .events = POLLIN, .revents = 0};
    std::array<char, 4096> part{};
    const ssize_t bytes =
        poll(&readable, 1, 0) > 0 ? read(ours.number(), part.data(), part.size()) : 0;
    if (bytes > 0) {
      output.append(part.data(), bytes);
    } else if (!has_ended) {
      absl::SleepFor(absl::Milliseconds(5));
    } else if (WIFEXITED(status) && WEXITSTATUS(status) == 0) {
      return output;
    } else {
      return InvalidArgument("it failed with exit code {}",
                             WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
    }
  }
  kill(-child, SIGKILL);
  waitpid(child, nullptr, 0);
  return InvalidArgument("it did not end within {} and 1 MiB",
                         absl::FormatDuration(kProcessTimeout));
}

}  // namespace

absl::StatusOr<Credentials> AssumeRoleWithWebIdentity(Http& http, const std::string& sts_url,
                                                      const std::string& token_file) {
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
      http.Perform({.method = "POST",
                    .url = sts_url,
                    .headers = {"content-type: application/x-www-form-urlencoded"},
                    .body = HttpBody::Of(form)});
  if (!response.ok()) return Annotate(response.status(), "cannot reach STS");
  if (!response->ok()) {
    const std::string code = response->XmlText("ErrorResponse/Error/Code");
    const bool passing =
        response->code >= 500 || code == "Throttling" || code == "IDPCommunicationError";
    return Error(passing ? absl::StatusCode::kUnavailable : absl::StatusCode::kPermissionDenied,
                 "STS refused it: {} {} {}", response->code, Printable(code),
                 Quote(response->XmlText("ErrorResponse/Error/Message")));
  }
  const auto field = [&](const std::string& name) {
    const std::string parent =
        "AssumeRoleWithWebIdentityResponse/AssumeRoleWithWebIdentityResult/Credentials/";
    return response->XmlText((parent + name).c_str());
  };
  return Expiring({field("AccessKeyId"), field("SecretAccessKey"), field("SessionToken")},
                  field("Expiration"));
}

std::string ContainerCredentialsUrl() {
  const std::string path = Environment("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
  return path.empty() ? Environment("AWS_CONTAINER_CREDENTIALS_FULL_URI")
                      : "http://169.254.170.2" + path;
}

absl::StatusOr<Credentials> AskContainerAgent(Http& http, const std::string& url) {
  if (!IsSafeForTokens(url)) {
    return InvalidArgument("{} must be HTTPS, on loopback, or the agent of ECS or EKS", Quote(url));
  }
  std::string token = Environment("AWS_CONTAINER_AUTHORIZATION_TOKEN");
  if (const std::string file = Environment("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
      !file.empty()) {
    ASSIGN_OR_RETURN(token, ReadCredentialFile(file));
    absl::StripAsciiWhitespace(&token);
  }
  if (Printable(token) != token) return InvalidArgument("the token has a control character");
  HttpRequest request{.url = url};
  if (!token.empty()) request.headers.push_back("authorization: " + token);
  ASSIGN_OR_RETURN(const std::string answer, AskLocally(http, std::move(request)));
  return KeysOfRole(answer);
}

absl::StatusOr<Credentials> AskInstanceMetadata(Http& http) {
  const std::string given =
      EnvironmentOr("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://169.254.169.254");
  const std::string root = std::string(absl::StripSuffix(given, "/")) + "/latest/";
  ASSIGN_OR_RETURN(
      const std::string issued,
      AskLocally(http,
                 {.method = "PUT",
                  .url = root + "api/token",
                  .headers = {"x-aws-ec2-metadata-token-ttl-seconds: 60", "content-length: 0"}},
                 kNoSuchMachine));
  ASSIGN_OR_RETURN(const std::string token, TidyToken(issued));
  HttpRequest request{.url = root + "meta-data/iam/security-credentials/",
                      .headers = {"x-aws-ec2-metadata-token: " + token}};
  ASSIGN_OR_RETURN(const std::string roles, AskLocally(http, request));
  // A role's name has only characters that may stand in a path.
  request.url += roles.substr(0, roles.find_first_of("\r\n"));
  ASSIGN_OR_RETURN(const std::string answer, AskLocally(http, request));
  return KeysOfRole(answer);
}

absl::StatusOr<Credentials> AskGoogleMetadata(Http& http) {
  const std::string url =
      fmt::format("http://{}/computeMetadata/v1/instance/service-accounts/default/token",
                  EnvironmentOr("GCE_METADATA_HOST", "metadata.google.internal"));
  ASSIGN_OR_RETURN(
      const std::string answer,
      AskLocally(http, {.url = url, .headers = {"Metadata-Flavor: Google"}}, kNoSuchMachine));
  const nlohmann::json json = ObjectIn(answer);
  const auto life = json.find("expires_in");
  if (life == json.end() || !life->is_number())
    return InvalidArgument("the answer has no expiration");
  return Credentials{"", "", TextField(json, "access_token"),
                     absl::Now() + absl::Seconds(life->get<double>())};
}

absl::StatusOr<Credentials> RunCredentialProcess(const std::string& command) {
  ASSIGN_OR_RETURN(const std::string output, OutputOf(command));
  const nlohmann::json json = ObjectIn(output);
  if (!json.contains("Version") || json["Version"] != 1) {
    return InvalidArgument("it did not print JSON with \"Version\": 1");
  }
  const Credentials keys{TextField(json, "AccessKeyId"), TextField(json, "SecretAccessKey"),
                         TextField(json, "SessionToken"), absl::Now() + kAssumedLife};
  const std::string expiration = TextField(json, "Expiration");
  return expiration.empty() ? keys : Expiring(keys, expiration);
}

}  // namespace shardkeep::server
