#include "client/connection.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "common/bytes.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "proto/convert.h"
#include "proto/credentials.h"
#include "proto/grpc_setup.h"

namespace shardkeep {
namespace {

constexpr int kMaxStreams = 64;
const std::chrono::steady_clock::time_point kLoadedAt = std::chrono::steady_clock::now();

absl::Status ValidateAddress(const std::string& address) {
  if (address.starts_with("unix:") && address.size() > 5) return absl::OkStatus();
  const size_t colon = address.rfind(':');
  int port = 0;
  if (colon != std::string::npos && colon > 0 && address.find_first_of("/ ") == std::string::npos &&
      absl::SimpleAtoi(address.substr(colon + 1), &port) && port > 0 && port < 65536) {
    return absl::OkStatus();
  }
  return InvalidArgument("{} is not a server address; give HOST:PORT or unix:PATH", Quote(address));
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Credentials(const ClientOptions& given) {
  if (given.tls_cert_file.empty() != given.tls_key_file.empty()) {
    return InvalidArgument("a client certificate and its key must be given together");
  }
  if (!given.tls && given.tls_ca_file.empty() && given.tls_cert_file.empty()) {
    return grpc::InsecureChannelCredentials();
  }
  grpc::SslCredentialsOptions tls;
  ASSIGN_OR_RETURN(tls.pem_root_certs, ReadPem(given.tls_ca_file));
  ASSIGN_OR_RETURN(tls.pem_cert_chain, ReadPem(given.tls_cert_file));
  ASSIGN_OR_RETURN(tls.pem_private_key, ReadPem(given.tls_key_file));
  return grpc::SslCredentials(tls);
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

absl::StatusOr<std::shared_ptr<Connection>> Connection::Create(const ClientOptions& options) {
  SetUpGrpc();
  RETURN_IF_ERROR(ValidateAddress(options.address));
  if (options.streams < 1 || options.streams > kMaxStreams) {
    return InvalidArgument("streams must be from 1 to {}, not {}", kMaxStreams, options.streams);
  }
  // A token read from a file usually ends in a newline.
  ClientOptions tidy = options;
  absl::StripAsciiWhitespace(&tidy.token);
  RETURN_IF_ERROR(CheckLimit("bytes in a token", tidy.token.size(), kMaxNameBytes));
  if (!std::ranges::all_of(tidy.token, absl::ascii_isgraph)) {
    return InvalidArgument("a token is printable ASCII with no spaces");
  }
  ASSIGN_OR_RETURN(std::shared_ptr<grpc::ChannelCredentials> credentials, Credentials(options));
  return std::make_shared<Connection>(std::move(tidy), std::move(credentials));
}

Connection::Connection(ClientOptions options, std::shared_ptr<grpc::ChannelCredentials> credentials)
    : options_(std::move(options)), credentials_(std::move(credentials)) {}

std::shared_ptr<grpc::Channel> Connection::Take(Lane lane) {
  const MutexLock lock(mu_);
  if (lane == Lane::kControl) return control_ ? control_ : control_ = Dial();
  if (idle_.empty()) return Dial();
  std::shared_ptr<grpc::Channel> channel = std::move(idle_.back());
  idle_.pop_back();
  return channel;
}

void Connection::Return(Lane lane, std::shared_ptr<grpc::Channel> channel, bool broken) {
  const MutexLock lock(mu_);
  if (broken) {
    // The others lead to the same server, and finding each one broken would cost a retry.
    idle_.clear();
    may_share_host_ = true;
    if (channel == control_) control_ = nullptr;
  } else if (lane == Lane::kData && std::ssize(idle_) < options_.streams) {
    idle_.push_back(std::move(channel));
  }
}

std::shared_ptr<grpc::Channel> Connection::Dial() const {
  grpc::ChannelArguments arguments;
  // Otherwise channels to one address share a connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A cluster's HTTP proxy is meant for the internet, not for checkpoints.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // Despite its name, this is how long one attempt to connect may take.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 10'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 20'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 30'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  const std::string& address = options_.address;
  return grpc::CreateCustomChannel(address.starts_with("unix:") ? address : "dns:///" + address,
                                   credentials_, arguments);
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

}  // namespace shardkeep
