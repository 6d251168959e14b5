// Blobs as the objects of an S3 bucket, with the local disk as a cache of packs.
#pragma once

#include <memory>
#include <string>

#include "server/base/metrics.h"
#include "server/bucket/bucket_options.h"
#include "server/storage/blob_store.h"

namespace shardkeep::server {

// The object by which conditional PUTs are tried. It stays, and tells stores apart.
inline constexpr char kProbe[] = "probe";

// Fails unless the bucket answers, and honours conditional PUTs. The caller has `directory` to
// itself.
absl::StatusOr<std::unique_ptr<BlobStore>> OpenBucketBlobStore(const BucketOptions& options,
                                                               const std::string& directory,
                                                               Metrics& metrics);

// Differs between stores, even if their URLs are the same.
absl::StatusOr<std::string> BucketId(BlobStore& blobs);

}  // namespace shardkeep::server
