// All that the data role needs from the catalog, which may be in this process or in another.
#pragma once

#include <memory>
#include <string>

#include "server/base/ids.h"
#include "server/cluster/roster.h"
#include "transport/channel.h"

namespace shardkeep::server {

struct Store;

// Thread-safe.
class CatalogLink {
 public:
  virtual ~CatalogLink() = default;

  // An id whose reads will be sent to this server, where the pack is already in the cache.
  virtual PackId NewPackId(SaveId save) = 0;
  // Has the catalog inspect a pack in which a piece did not read well. It does not take our word
  // for it.
  virtual void ReportDamage(const std::string& project, PackId pack, int64_t offset_bytes) = 0;
};

std::unique_ptr<CatalogLink> LinkInProcess(Store& store, Roster& roster);

struct LinkOptions {
  // HOST:PORT of the catalog.
  std::string address;
  // It is read for each call, so it can be replaced. Empty means no token.
  std::string token_file;
  // Empty means no TLS.
  std::string tls_ca_file;
};

// A data server's link. Its registration ends when it is destroyed.
class RemoteLink : public CatalogLink {
 public:
  // `identity` has this server's certificate and key, if any.
  static absl::StatusOr<std::unique_ptr<RemoteLink>> Create(const LinkOptions& options,
                                                            TlsFiles identity,
                                                            const ClusterTerms& terms);

  // Registers `address` now, and then every second, whatever the catalog answers.
  virtual void Join(const std::string& address) = 0;
  virtual void Leave() = 0;
  // Whether the catalog has ever taken it.
  virtual bool joined() = 0;
};

}  // namespace shardkeep::server
