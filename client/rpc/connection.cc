#include "client/rpc/connection.h"

#include <algorithm>
#include <chrono>
#include <map>

#include "common/status.h"
#include "common/text.h"
#include "transport/convert.h"
#include "transport/credentials.h"

namespace shardkeep::internal {
namespace {

constexpr int kMaxStreams = 64;
constexpr std::chrono::seconds kAvoidFor(30);
// The server closes a connection that goes unused for longer, and finding that out costs a retry.
constexpr std::chrono::seconds kReuseWithin(20);

std::optional<TlsFiles> TlsOf(const ClientOptions& given) {
  if (!given.tls && given.tls_ca_file.empty() && given.tls_cert_file.empty()) return std::nullopt;
  return TlsFiles{given.tls_ca_file, given.tls_cert_file, given.tls_key_file};
}

}  // namespace

absl::StatusOr<std::shared_ptr<Connection>> Connection::Create(const ClientOptions& options,
                                                               Reviver reviver) {
  if (!options.address.starts_with("unix:") || options.address == "unix:") {
    RETURN_IF_ERROR(ValidateHostPort(options.address));
  }
  if (options.streams < 1 || options.streams > kMaxStreams) {
    return InvalidArgument("streams must be from 1 to {}, not {}", kMaxStreams, options.streams);
  }
  ClientOptions tidy = options;
  ASSIGN_OR_RETURN(tidy.token, TidyToken(options.token));
  if (options.tls_cert_file.empty() != options.tls_key_file.empty()) {
    return InvalidArgument("a client certificate and its key must be given together");
  }
  ASSIGN_OR_RETURN(std::shared_ptr<grpc::ChannelCredentials> credentials,
                   ChannelCredentials(TlsOf(options)));
  return std::make_shared<Connection>(std::move(tidy), std::move(credentials), std::move(reviver));
}

Connection::Connection(ClientOptions options, std::shared_ptr<grpc::ChannelCredentials> credentials,
                       Reviver reviver)
    : options_(std::move(options)),
      credentials_(std::move(credentials)),
      reviver_(std::move(reviver)),
      direct_lines_(options_.address, TlsOf(options_), 2 * static_cast<size_t>(options_.streams)) {}

Line Connection::Take(Purpose purpose, const std::string& server) {
  const MutexLock lock(mu_);
  if (purpose == Purpose::kControl) return control_.channel ? control_ : control_ = Dial("");
  std::vector<Idle>& idle = idle_[server];
  std::erase_if(idle, [now = std::chrono::steady_clock::now()](const Idle& it) {
    return now - it.since > kReuseWithin;
  });
  if (idle.empty()) return Dial(server);
  Line line = std::move(idle.back().line);
  idle.pop_back();
  return line;
}

void Connection::Return(Purpose purpose, const std::string& server, Line line, bool broken) {
  const MutexLock lock(mu_);
  if (broken) {
    // The others lead to the same server, and finding each one broken would cost a retry.
    idle_.erase(server);
    may_share_host_ = true;
    if (line.channel == control_.channel) control_ = {};
  } else if (purpose == Purpose::kData && std::ssize(idle_[server]) < 2 * options_.streams) {
    // A sender has two while a pack is sealed.
    idle_[server].push_back({std::move(line), std::chrono::steady_clock::now()});
  }
}

absl::Duration Connection::LongestSilence(const std::string& server) {
  // Another can take a data server's place, so there is no reason to wait long for it.
  return absl::Seconds(server.empty() ? 50 : 15);
}

void Connection::NoteBroken(const std::string& server) {
  direct_lines_.DropIdle(server);
  may_share_host_ = true;
  const MutexLock lock(mu_);
  failed_at_[server] = std::chrono::steady_clock::now();
}

void Connection::NoteFeatures(std::set<std::string, std::less<>> features) {
  const MutexLock lock(mu_);
  features_ = std::move(features);
}

bool Connection::IsKnownToHave(std::string_view feature) {
  const MutexLock lock(mu_);
  return features_.contains(feature);
}

std::vector<std::string> Connection::Usable(const std::vector<std::string>& servers) {
  if (servers.empty()) return {""};
  const MutexLock lock(mu_);
  std::erase_if(idle_, [&](const auto& it) { return std::ranges::count(servers, it.first) == 0; });
  std::erase_if(failed_at_, [now = std::chrono::steady_clock::now()](const auto& it) {
    return now - it.second > kAvoidFor;
  });
  std::vector<std::string> usable;
  const std::string* least_recent = nullptr;
  for (const std::string& server : servers) {
    if (!failed_at_.contains(server)) {
      usable.push_back(server);
    } else if (least_recent == nullptr || failed_at_[server] < failed_at_[*least_recent]) {
      least_recent = &server;
    }
  }
  return usable.empty() ? std::vector{*least_recent} : usable;
}

Line Connection::Dial(const std::string& server) const {
  if (server.empty())
    return shardkeep::Dial({options_.address, "", LongestSilence("")}, credentials_);
  return shardkeep::Dial({server, options_.address, LongestSilence(server)}, credentials_);
}

}  // namespace shardkeep::internal
