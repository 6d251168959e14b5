// Where a bucket's requests go, from the flags, the environment and AWS's files.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/bucket/bucket_options.h"

namespace shardkeep::server {

struct BucketAddress {
  // Makes no request.
  static absl::StatusOr<BucketAddress> Resolve(const BucketOptions& options);

  // Google Cloud Storage, which has its own names for S3's headers, and does not take a mix.
  bool is_google = false;
  std::string region;
  // Such as "https://" and "name.s3.eu-west-1.amazonaws.com".
  std::string scheme;
  std::string host;
  // The bucket's path there, escaped. It ends with a slash.
  std::string root;
  // Not escaped. It ends with a slash unless it is empty.
  std::string prefix;
  // The authorities to trust. Empty for the system's.
  std::string ca_file;
  // Why AWS's files may not have given what their user meant. Empty if nothing suggests that.
  std::string doubt;

  // Such as "x-amz-date" for "date".
  std::string Header(const std::string& name) const {
    return (is_google ? "x-goog-" : "x-amz-") + name;
  }
};

}  // namespace shardkeep::server
