// Accepts calls, over gRPC and over the direct channel, and gives each to its method's handler.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/rpc/handler.h"

namespace shardkeep::server {

struct ListenOptions {
  // HOST:PORT or unix:PATH. Port 0 picks a free one.
  std::string address = "127.0.0.1:7070";
  // PEM files. Without a certificate there is no TLS.
  std::string tls_cert_file;
  std::string tls_key_file;
  // If set, clients need a certificate from one of these authorities.
  std::string tls_client_ca_file;
  // How many streams of pieces are served at once. This is what bounds the server's memory.
  int max_streams = 32;
  // Lets clients on this host move bytes through shared memory and lent packs.
  bool same_host = true;
  // Offers the direct channel, on the same address. A Unix socket never has it.
  bool direct = true;
  // How long a stream may idle while others wait for its place.
  absl::Duration idle_limit = absl::Seconds(30);
  // How long a connection may go without a call.
  absl::Duration unused_limit = absl::Seconds(30);
};

// Destroying it cancels the open calls, and waits until their handlers are gone.
class Listener {
 public:
  // Takes the address. Calls wait, and health checks answer NOT_SERVING, until Serve.
  static absl::StatusOr<std::unique_ptr<Listener>> Bind(const ListenOptions& options);
  virtual ~Listener() = default;

  virtual void Serve(const Roles& roles, const Access& access) = 0;
  // With the port that was picked.
  virtual const std::string& address() const = 0;
  virtual bool has_direct_channel() const = 0;
  virtual const Counter& refused_connections() const = 0;
  // Makes health checks answer NOT_SERVING.
  virtual void AnnounceShutdown() = 0;
};

}  // namespace shardkeep::server
