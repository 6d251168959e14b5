// Which bucket to keep a store in, and how.
#pragma once

#include <cstdint>
#include <string>

#include "absl/time/time.h"
#include "common/limits.h"

namespace shardkeep::server {

struct BucketOptions {
  // s3://BUCKET[/PREFIX]. Empty means that the store is in the data directory.
  std::string url;
  // Empty means AWS.
  std::string endpoint;
  // Empty means the one that the environment names, or us-east-1.
  std::string region;
  // How long one request is retried.
  absl::Duration patience = absl::Seconds(20);
  int64_t cache_bytes = 16 * kGiB;
};

}  // namespace shardkeep::server
