#include "transport/channel.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "absl/strings/numbers.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "transport/credentials.h"
#include "transport/grpc_setup.h"
#include "transport/tether.h"

namespace shardkeep {

absl::Status ValidateHostPort(const std::string& address) {
  const size_t colon = address.rfind(':');
  int port = 0;
  if (colon != std::string::npos && colon > 0 && address.find_first_of("/ ") == std::string::npos &&
      absl::SimpleAtoi(address.substr(colon + 1), &port) && port > 0 && port < 65536) {
    return absl::OkStatus();
  }
  return InvalidArgument("{} is not a server address; give HOST:PORT", Quote(address));
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ChannelCredentials(
    const std::optional<TlsFiles>& tls) {
  SetUpGrpc();
  if (!tls) return grpc::InsecureChannelCredentials();
  grpc::SslCredentialsOptions options;
  ASSIGN_OR_RETURN(options.pem_root_certs, ReadPem(tls->ca));
  ASSIGN_OR_RETURN(options.pem_cert_chain, ReadPem(tls->cert));
  ASSIGN_OR_RETURN(options.pem_private_key, ReadPem(tls->key));
  return grpc::SslCredentials(options);
}

Line Dial(const Destination& destination,
          const std::shared_ptr<grpc::ChannelCredentials>& credentials) {
  grpc::ChannelArguments arguments;
  // Otherwise channels to one address share a connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A cluster's HTTP proxy is meant for the internet, not for checkpoints.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // Despite its name, this is how long one attempt to connect may take.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 10'000);
  const auto silence_ms = static_cast<int>(absl::ToInt64Milliseconds(destination.longest_silence));
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, silence_ms * 2 / 5);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, silence_ms * 3 / 5);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  if (const std::string& other = destination.certified_as; !other.empty()) {
    arguments.SetSslTargetNameOverride(other.substr(0, other.rfind(':')));
  }
  const std::string& address = destination.address;
  std::shared_ptr<Tether> tether = Tether::Tie(arguments);
  return {grpc::CreateCustomChannel(address.starts_with("unix:") ? address : "dns:///" + address,
                                    credentials, arguments),
          std::move(tether)};
}

}  // namespace shardkeep
