// A running server: a store, its background threads and its network.
#pragma once

#include <memory>
#include <string>

#include "server/exporter.h"
#include "server/rpc/listener.h"
#include "server/store_options.h"
#include "server/upkeep/background.h"

namespace shardkeep {

struct ServerOptions {
  StoreOptions store;
  ListenOptions listen;
  UpkeepOptions upkeep;
  // Empty means that no token is needed.
  std::string token_file;
  // Empty means no metrics.
  std::string metrics_address;
  // Allows listening beyond loopback with neither tokens nor client certificates.
  bool insecure = false;
};

// Destroying it ends the open calls with UNAVAILABLE, which clients retry.
class Server {
 public:
  // The caller has the data directory to itself.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options);
  Server();
  ~Server();

  const std::string& address() const { return listener_->address(); }
  Store& store() const { return *store_; }

  // Takes no new saves, and gives those under way up to `grace` to commit.
  void Drain(absl::Duration grace);

 private:
  void ReloadTokens();

  std::unique_ptr<Access> access_;
  absl::Status reloaded_;
  std::unique_ptr<Periodic> reloader_;
  std::unique_ptr<Store> store_;
  std::unique_ptr<Exporter> exporter_;
  std::unique_ptr<Listener> listener_;
  // It stops first, because a call may be waiting for its collection to end.
  std::unique_ptr<Background> background_;
};

}  // namespace shardkeep
