// The data servers that a catalog has heard from lately.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/clock.h"
#include "common/mutex.h"

namespace shardkeep::v1 {
class RegisterRequest;
}  // namespace shardkeep::v1

namespace shardkeep::server {

// What the servers of one cluster must have in common.
struct ClusterTerms {
  // Empty for a store in a local directory, which has no data servers.
  std::string object_store;
  std::string bucket_id;
  bool requires_token = false;
  bool requires_certificate = false;
  bool tls = false;
};

// Thread-safe. It lives in memory: data servers register again every second.
class Roster {
 public:
  Roster(ClusterTerms terms, bool catalog_serves_data, const Clock& clock)
      : terms_(std::move(terms)), catalog_serves_data_(catalog_serves_data), clock_(clock) {}

  // Refuses a server that has another bucket, or that would let in whom the catalog would not.
  absl::Status Register(const v1::RegisterRequest& request);

  // Their addresses, in ascending order.
  std::vector<std::string> Registered();
  // The same, after "" if the catalog serves data too. UNAVAILABLE if that makes none.
  absl::StatusOr<std::vector<std::string>> Serving();

 private:
  const ClusterTerms terms_;
  const bool catalog_serves_data_;
  const Clock& clock_;
  Mutex mu_;
  std::map<std::string, absl::Time> heard_at_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep::server
