// A running server: a store, its background threads and its network.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "server/cluster/catalog_link.h"
#include "server/exporter.h"
#include "server/load/shared_deltas.h"
#include "server/rpc/listener.h"
#include "server/storage/checked_pieces.h"
#include "server/storage/read_history.h"
#include "server/store/background.h"
#include "server/store/store_options.h"

namespace shardkeep::server {

enum class Role { kBoth, kCatalog, kData };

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
  Role role = Role::kBoth;
  // These two are for Role::kData. Trainers are told the listening address unless one is given.
  LinkOptions catalog;
  std::string advertised_address;
};

// Destroying it ends the open calls with UNAVAILABLE, which clients retry.
class Server {
 public:
  // The caller has the data directory to itself.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options);
  Server();
  ~Server();

  const std::string& address() const { return listener_->address(); }
  // A data server has none.
  Store& store() const { return *store_; }

  // Takes no new saves, and gives those under way up to `grace` to commit.
  void Drain(absl::Duration grace);

 private:
  absl::Status BecomeCatalog(const ServerOptions& options);
  absl::Status BecomeDataServer(const ServerOptions& options);
  void ReloadTokens();

  std::unique_ptr<Access> access_;
  absl::Status reloaded_;
  // A catalog's parts, and then a data server's.
  std::unique_ptr<Store> store_;
  std::unique_ptr<Roster> roster_;
  std::unique_ptr<CatalogLink> own_link_;
  Metrics data_metrics_;
  std::unique_ptr<BlobStore> data_blobs_;
  std::unique_ptr<RemoteLink> remote_link_;

  ReadHistory read_history_;
  CheckedPieces checked_pieces_;
  SharedDeltas deltas_;
  std::optional<Roles> roles_;
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<Exporter> exporter_;
  std::unique_ptr<Periodic> watcher_;
  // It stops first, because a call may be waiting for its collection to end.
  std::unique_ptr<Background> background_;
};

}  // namespace shardkeep::server
