// Serves the store's figures to Prometheus, at /metrics.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace shardkeep::server {

struct Roles;

class Exporter {
 public:
  // `address` is IP:PORT. Port 0 picks a free one.
  static absl::StatusOr<std::unique_ptr<Exporter>> Bind(const std::string& address);
  virtual ~Exporter() = default;
  // Until then /metrics answers with no figures.
  virtual void Serve(const Roles& roles) = 0;
  // From then on /ready answers. It may be called again.
  virtual void AnnounceReady() = 0;
  virtual int port() const = 0;
};

}  // namespace shardkeep::server
