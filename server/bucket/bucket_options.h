// Which bucket to keep a store in, and how.
#pragma once

#include <cstdint>
#include <string>

#include "absl/time/time.h"
#include "common/limits.h"

namespace shardkeep::server {

struct BucketOptions {
  // s3://BUCKET[/PREFIX] or gs://BUCKET[/PREFIX]. Empty means that the store is in the data
  // directory.
  std::string url;
  // Each of these three may be left to the environment and AWS's files: see BucketAddress.
  std::string endpoint;
  std::string region;
  // "path" or "virtual".
  std::string addressing = {};
  // The key that the service is to encrypt new objects with. Empty means the bucket's default.
  std::string kms_key = {};
  // How long one request is retried.
  absl::Duration patience = absl::Seconds(20);
  int64_t cache_bytes = 16 * kGiB;
};

}  // namespace shardkeep::server
