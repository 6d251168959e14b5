#include "client/web/gateway.h"

#include <arpa/inet.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "client/formats/paths.h"
#include "client/web/page_api.h"
#include "client/web/page_files.h"
#include "common/listen_address.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::web {
namespace {

// A link cannot carry a header. So the page sets this, for one file's path and for a few seconds.
constexpr char kTokenCookie[] = "shardkeep_token";
// The server may come back with other settings.
constexpr absl::Duration kTrustServerFor = absl::Seconds(30);
constexpr absl::Duration kStartTimeout = absl::Seconds(5);

Response PageResponse(const std::string& name) {
  static const std::map<std::string, std::string> kTypes = {
      {".css", "text/css; charset=utf-8"},
      {".html", "text/html; charset=utf-8"},
      {".js", "text/javascript; charset=utf-8"},
      {".svg", "image/svg+xml"}};
  const std::optional<std::string_view> file = PageFile(name);
  const auto type = kTypes.find(Path(name).extension());
  if (!file || type == kTypes.end()) return ErrorResponse(NotFound("there is no such file"));
  return {.headers = {{"Content-Type", type->second}}, .body = std::string(*file)};
}

bool IsIpAddress(const std::string& host) {
  in6_addr ip{};
  return inet_pton(AF_INET, host.c_str(), &ip) == 1 || inet_pton(AF_INET6, host.c_str(), &ip) == 1;
}

std::string BearerOf(const Request& request) {
  constexpr absl::string_view kScheme = "Bearer ";
  const std::string header = request.Header("authorization");
  return absl::StartsWithIgnoreCase(header, kScheme) ? header.substr(kScheme.size()) : "";
}

}  // namespace

absl::StatusOr<std::unique_ptr<Gateway>> Gateway::Start(GatewayOptions options) {
  ASSIGN_OR_RETURN(const ListenAddress address, ListenAddress::Parse(options.http.address));
  for (const std::string& host : options.allowed_hosts) {
    if (host != "*" && host.find_first_of(":/*") != std::string::npos) {
      return InvalidArgument("--allow-host takes a host's name alone, or '*', not {}", Quote(host));
    }
  }
  options.allowed_hosts.insert(options.allowed_hosts.end(), {"localhost", address.host});
  std::unique_ptr<Gateway> gateway(new Gateway(std::move(options)));
  const GatewayOptions& given = gateway->options_;
  gateway->needs_tokens_ = !address.IsLoopback() && !given.insecure;
  const absl::Status exposure = gateway->CheckExposure({.timeout = kStartTimeout});
  if (absl::IsPermissionDenied(exposure)) return absl::InvalidArgumentError(exposure.message());
  ASSIGN_OR_RETURN(gateway->http_,
                   HttpServer::Start(given.http, [it = gateway.get()](auto& request) {
                     return it->Answer(request);
                   }));
  if (!address.IsLoopback() && given.http.tls_cert_file.empty()) {
    given.warn(InvalidArgument("traffic is not encrypted"));
  }
  return gateway;
}

Response Gateway::Answer(const Request& request) {
  if (const absl::Status host = CheckHost(request.Header("host")); !host.ok()) {
    return ErrorResponse(421, host);
  }
  // No repository's id starts with a hyphen.
  const std::vector<std::string>& path = request.path;
  const auto is_under = [&](std::string_view folder) {
    return path.size() == 3 && path[0] == "-" && path[1] == folder;
  };
  if (path.empty()) return PageResponse("index.html");
  if (is_under("page")) return PageResponse(path[2]);
  if (path == std::vector<std::string>{"-", "health"}) return JsonResponse(Json::Object());
  // Another site's page could not read the answers, but it could have the server do the work.
  const std::string site = request.Header("sec-fetch-site");
  const bool is_link = request.Header("sec-fetch-dest") == "document" && !is_under("api");
  if (site.ends_with("-site") && !is_link) {
    return ErrorResponse(absl::PermissionDeniedError("another site's page cannot use the gateway"));
  }
  if (is_under("api") && path[2] == "about") {
    return JsonResponse(Json::Object{{"server", options_.server}});
  }

  const std::optional<HubRoute> route = HubRoute::Parse(path);
  if (!route && !is_under("api")) return ErrorResponse(NotFound("there is no such route"));
  const absl::StatusOr<Caller> caller =
      CallerOf(request, route && route->kind == HubRoute::Kind::kFile);
  if (!caller.ok()) return ErrorResponse(caller.status());
  if (route) return AnswerHub(*route, request, *caller, revisions_, options_.warn);
  const absl::StatusOr<Json> json = AnswerPage(path[2], request, *caller, revisions_);
  return json.ok() ? JsonResponse(*json) : ErrorResponse(json.status());
}

// Whoever owns a name can point it at this address, and a browser then lets that owner's pages read
// from the gateway. An IP address has no such owner.
absl::Status Gateway::CheckHost(const std::string& header) const {
  const bool has_port = header.find(':') != std::string::npos && !header.ends_with(']');
  const ListenAddress given{has_port ? header.substr(0, header.rfind(':')) : header};
  const auto allows = [&](const std::string& host) {
    return host == "*" || absl::EqualsIgnoreCase(host, given.host);
  };
  if (IsIpAddress(given.BareHost()) || std::ranges::any_of(options_.allowed_hosts, allows)) {
    return absl::OkStatus();
  }
  return InvalidArgument("the gateway does not answer to the name {}; give it --allow-host",
                         Quote(given.host));
}

absl::Status Gateway::CheckExposure(const CallOptions& call) {
  if (!needs_tokens_) return absl::OkStatus();
  {
    const MutexLock lock(mu_);
    if (absl::Now() < asked_for_token_at_ + kTrustServerFor) return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const Client anyone, options_.connect(""));
  const absl::Status answer = anyone.Ping(call);
  if (answer.ok()) {
    return Error(absl::StatusCode::kPermissionDenied,
                 "anyone who can reach {} could read every checkpoint; give the server "
                 "--token-file, or the gateway --insecure to allow that",
                 Quote(options_.http.address));
  }
  if (!absl::IsUnauthenticated(answer)) return answer;
  const MutexLock lock(mu_);
  asked_for_token_at_ = absl::Now();
  return absl::OkStatus();
}

absl::StatusOr<Caller> Gateway::CallerOf(const Request& request, bool is_download) {
  CallOptions call{.timeout = options_.timeout,
                   .keep_going = [is_abandoned = request.is_abandoned](int64_t /*done_bytes*/) {
                     return !is_abandoned();
                   }};
  RETURN_IF_ERROR(CheckExposure(call));
  std::string token = BearerOf(request);
  if (token.empty() && is_download) token = request.Cookie(kTokenCookie);
  absl::StatusOr<Client> client = options_.connect(token);
  // The other settings were good at the start, so it is the token that no server would take.
  if (absl::IsInvalidArgument(client.status()) && !token.empty()) {
    return absl::UnauthenticatedError(client.status().message());
  }
  RETURN_IF_ERROR(client.status());
  return Caller{*std::move(client), std::move(call)};
}

}  // namespace shardkeep::internal::web
