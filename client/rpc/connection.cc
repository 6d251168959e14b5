#include "client/rpc/connection.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <tuple>

#include "common/bytes.h"
#include "common/digest.h"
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
const std::chrono::steady_clock::time_point kLoadedAt = std::chrono::steady_clock::now();

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Credentials(const ClientOptions& given) {
  if (given.tls_cert_file.empty() != given.tls_key_file.empty()) {
    return InvalidArgument("a client certificate and its key must be given together");
  }
  if (!given.tls && given.tls_ca_file.empty() && given.tls_cert_file.empty()) {
    return ChannelCredentials(std::nullopt);
  }
  return ChannelCredentials(TlsFiles{given.tls_ca_file, given.tls_cert_file, given.tls_key_file});
}

// Starts afresh in a forked child, which is another process to the server.
class ProcessIdentity {
 public:
  void Fill(const Member& member, std::string_view kind, std::string_view name, v1::Member* out) {
    const MutexLock lock(mu_);
    if (std::exchange(pid_, getpid()) != pid_) {
      if (incarnation_ != 0) started_ = std::chrono::steady_clock::now();
      incarnation_ = RandomId();
      calls_.clear();
    }
    out->set_incarnation(member.incarnation.value_or(incarnation_));
    out->set_age_ms((std::chrono::steady_clock::now() - started_) / std::chrono::milliseconds(1));
    if (member.call) {
      out->set_call(*member.call);
    } else if (member.world_size > 1) {
      out->set_call(
          calls_[{std::string(kind), std::string(name), member.job, member.group, member.rank}]++);
    }
  }

 private:
  Mutex mu_;
  std::chrono::steady_clock::time_point started_ ABSL_GUARDED_BY(mu_) = kLoadedAt;
  pid_t pid_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t incarnation_ ABSL_GUARDED_BY(mu_) = 0;
  std::map<std::tuple<std::string, std::string, std::string, std::string, int>, uint64_t> calls_
      ABSL_GUARDED_BY(mu_);
};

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
  ASSIGN_OR_RETURN(std::shared_ptr<grpc::ChannelCredentials> credentials, Credentials(options));
  return std::make_shared<Connection>(std::move(tidy), std::move(credentials), std::move(reviver));
}

Connection::Connection(ClientOptions options, std::shared_ptr<grpc::ChannelCredentials> credentials,
                       Reviver reviver)
    : options_(std::move(options)),
      credentials_(std::move(credentials)),
      reviver_(std::move(reviver)) {}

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

void Connection::Avoid(const std::string& server) {
  const MutexLock lock(mu_);
  failed_at_[server] = std::chrono::steady_clock::now();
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
  if (server.empty()) return shardkeep::Dial({options_.address}, credentials_);
  // Another can take its place, so there is no reason to wait long for it.
  return shardkeep::Dial({server, options_.address, absl::Seconds(15)}, credentials_);
}

std::string PartyOf(const v1::Member& member, std::string_view kind) {
  if (member.job().empty()) return fmt::format("{:x}", RandomId());
  return Hex(Sha256(std::string(kind) + member.job()).substr(0, 8));  // A header takes only ASCII.
}

absl::Status Identify(const Member& member, std::string_view kind, std::string_view name,
                      v1::Member* out) {
  if (member.rank < 0 || member.world_size < 1) {
    return InvalidArgument("there is no rank {} in a world size of {}", member.rank,
                           member.world_size);
  }
  out->set_job(member.job);
  out->set_group(member.group);
  out->set_rank(member.rank);
  out->set_world_size(member.world_size);
  RETURN_IF_ERROR(ValidateMember(*out));
  static auto* const identity = new ProcessIdentity;
  identity->Fill(member, kind, name, out);
  return absl::OkStatus();
}

}  // namespace shardkeep::internal
