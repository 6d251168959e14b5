// The keys that sign requests to a bucket, from the places where AWS's own tools look first.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/bucket/http.h"

namespace shardkeep::server {

struct AwsKeys {
  std::string id;
  std::string secret;
  // Empty unless they are temporary.
  std::string session_token;
  absl::Time expiry = absl::InfiniteFuture();
};

// One profile of a shared credentials file. Errors never hold the file's text.
absl::StatusOr<AwsKeys> ParseAwsProfile(std::string_view text, std::string_view profile);

// Thread-safe. It tries the environment, then a web identity, then the shared credentials file.
class AwsKeySource {
 public:
  AwsKeySource(Http& http, std::string region) : http_(http), region_(std::move(region)) {}

  // Renews them when they are due. If that fails, those at hand serve until they expire.
  absl::StatusOr<AwsKeys> Get();

 private:
  absl::StatusOr<AwsKeys> Fetch();
  absl::StatusOr<AwsKeys> AssumeRole(const std::string& token_file);

  Http& http_;
  const std::string region_;
  Mutex mu_;
  AwsKeys keys_ ABSL_GUARDED_BY(mu_) = {.expiry = absl::InfinitePast()};
  absl::Time renew_at_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
};

}  // namespace shardkeep::server
