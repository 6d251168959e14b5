#include "server/server.h"

#include <arpa/inet.h>

#include <algorithm>

#include "absl/strings/numbers.h"
#include "common/status.h"
#include "common/text.h"
#include "server/base/logging.h"
#include "server/base/version.h"
#include "server/store.h"

namespace shardkeep {
namespace {

absl::StatusOr<bool> IsLocal(const std::string& address) {
  if (address.starts_with("unix:")) return true;
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  if (colon == std::string::npos || colon == 0 ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port > UINT16_MAX) {
    return InvalidArgument("cannot listen on {}: give HOST:PORT or unix:PATH", Quote(address));
  }
  const std::string host = address.substr(0, colon);
  in_addr ip{};
  if (inet_pton(AF_INET, host.c_str(), &ip) == 1) return ntohl(ip.s_addr) >> 24 == IN_LOOPBACKNET;
  return host == "localhost" || host == "[::1]";
}

absl::Status CheckExposure(const ServerOptions& options) {
  const ListenOptions& listen = options.listen;
  ASSIGN_OR_RETURN(const bool local, IsLocal(listen.address));
  if (listen.tls_cert_file.empty() != listen.tls_key_file.empty() ||
      (listen.tls_cert_file.empty() && !listen.tls_client_ca_file.empty())) {
    return InvalidArgument("TLS needs both --tls-cert and --tls-key");
  }
  if (local) return absl::OkStatus();
  if (options.token_file.empty() && listen.tls_client_ca_file.empty() && !options.insecure) {
    return InvalidArgument(
        "anyone who can reach {} could read and delete checkpoints; give --token-file or "
        "--tls-client-ca, or --insecure to allow that",
        Quote(listen.address));
  }
  if (listen.tls_cert_file.empty()) Log(Level::kWarning, "traffic is not encrypted");
  return absl::OkStatus();
}

}  // namespace

Server::Server() = default;
Server::~Server() = default;

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options) {
  RETURN_IF_ERROR(CheckExposure(options));
  auto server = std::make_unique<Server>();
  ASSIGN_OR_RETURN(server->access_, Access::Open(options.token_file));
  ASSIGN_OR_RETURN(server->store_, Store::Open(options.store));
  Store& store = *server->store_;
  if (!options.metrics_address.empty()) {
    ASSIGN_OR_RETURN(server->exporter_, Exporter::Start(options.metrics_address, store));
    Log(Level::kInfo, "serving metrics", {{"port", server->exporter_->port()}});
  }
  ASSIGN_OR_RETURN(server->listener_, Listener::Start(options.listen, store, *server->access_));
  server->background_ = std::make_unique<Background>(store, options.upkeep);
  server->reloader_ = std::make_unique<Periodic>(
      absl::Seconds(1), [server = server.get()] { server->ReloadTokens(); });
  Log(Level::kInfo, "serving",
      {{"address", server->address()}, {"data", options.store.directory}, {"version", Version()}});
  return server;
}

void Server::ReloadTokens() {
  const absl::Status reloaded = access_->Reload();
  if (std::exchange(reloaded_, reloaded) == reloaded || reloaded.ok()) return;
  Log(Level::kError, "keeping the earlier tokens", {{"error", reloaded}});
}

void Server::Drain(absl::Duration grace) {
  listener_->AnnounceShutdown();
  store_->saves.Drain();
  const Clock& clock = Clock::Real();
  const absl::Time end = clock.Steady() + grace;
  while (clock.Steady() < end && std::ranges::any_of(store_->saves.Open(), &OpenSave::IsUnderWay)) {
    absl::SleepFor(absl::Milliseconds(20));
  }
}

}  // namespace shardkeep
