// Signature Version 4, in AWS's form and in Google's.
//
// libcurl can sign too, but its releases differ on paths and queries that need escaping, and some
// sign them wrongly.
#pragma once

#include <map>
#include <string>

#include "absl/time/time.h"
#include "server/bucket/bucket_address.h"
#include "server/bucket/credentials.h"
#include "server/bucket/http.h"

namespace shardkeep::server {

struct BucketRequest {
  std::string method = "GET";
  // Within the bucket, and so with the prefix. Empty for the bucket itself.
  std::string key = {};
  // Neither of these is escaped. The names of headers are in lower case.
  std::map<std::string, std::string> query = {};
  std::map<std::string, std::string> headers = {};
  HttpBody body = {};
  MutableBytes into = {};
};

// The signature covers the headers and not the body, which has a cheaper checksum among them.
HttpRequest Sign(BucketRequest request, const BucketAddress& address,
                 const Credentials& credentials, absl::Time now);

}  // namespace shardkeep::server
