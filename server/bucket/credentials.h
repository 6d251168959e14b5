// What authorises requests to a bucket, from the places where the clouds' own tools look.
#pragma once

#include <atomic>
#include <string>

#include "absl/status/statusor.h"
#include "server/bucket/bucket_address.h"
#include "server/bucket/http.h"

namespace shardkeep::server {

// A key and its secret, or a token, or both.
struct Credentials {
  std::string id;
  std::string secret;
  // With a key, its session's token. Alone, a bearer token.
  std::string token;
  absl::Time expiry = absl::InfiniteFuture();
  // Where they came from, such as "the environment".
  std::string source = {};
  // How they may differ from what their user meant.
  std::string warning = {};
};

// Thread-safe. docs/buckets.md lists the sources in their order.
class CredentialChain {
 public:
  // Both outlive it.
  CredentialChain(Http& http, const BucketAddress& address) : http_(http), address_(address) {}

  // Renews them when they are due. If that fails, those at hand serve until they expire.
  absl::StatusOr<Credentials> Get();
  // For keys that the service calls expired.
  void RenewEarly(const Credentials& refused);

 private:
  absl::StatusOr<Credentials> Fetch();

  Http& http_;
  const BucketAddress& address_;
  std::atomic<bool> uses_profile_ = false;
  Mutex mu_;
  Credentials held_ ABSL_GUARDED_BY(mu_) = {.expiry = absl::InfinitePast()};
  absl::Time renew_at_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
};

}  // namespace shardkeep::server
