// The few S3 operations that a store needs, each retried until the bucket gives a real answer.
//
// NOT_FOUND means that the bucket said that the key is absent. Anything else that goes wrong, a
// refusal included, is Reason::kObjectStore, and so is never taken for lost data.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/base/metrics.h"
#include "server/base/waits.h"
#include "server/bucket/aws_keys.h"
#include "server/bucket/bucket_options.h"
#include "server/storage/file_system.h"

namespace shardkeep::server {

// Thread-safe. Names are relative to the prefix, and need no escaping.
class Bucket {
 public:
  struct Tail {
    // Of the whole object.
    int64_t size_bytes = 0;
    std::string bytes;
    // Marks the call of PutIfAbsent that made it.
    std::string writer;
  };

  // Makes no request.
  static absl::StatusOr<std::unique_ptr<Bucket>> Open(const BucketOptions& options,
                                                      Metrics& metrics);
  Bucket(const BucketOptions& options, const std::string& name, std::string prefix,
         Metrics& metrics);

  // ALREADY_EXISTS only if another call made it. After Reason::kObjectStore the object may exist,
  // or appear later.
  absl::Status PutIfAbsent(const std::string& name, const HttpBody& body, uint32_t crc32);
  // Up to the last `bytes` of an object.
  absl::StatusOr<Tail> GetTail(const std::string& name, int64_t bytes);
  // Fills all of `out`. DATA_LOSS if the object ends sooner.
  absl::Status GetRange(const std::string& name, int64_t offset_bytes, MutableBytes out);
  // In no promised order.
  absl::StatusOr<std::vector<FileInfo>> List(std::string_view folder);
  // OK if it is absent.
  absl::Status Delete(const std::string& name);

  const Waits& waits() const { return waits_; }

 private:
  std::string UrlOf(const std::string& name) const { return root_ + prefix_ + name; }
  // Gives the first response that is not worth retrying.
  absl::StatusOr<HttpResponse> Send(const HttpRequest& request);
  absl::StatusOr<HttpResponse> Attempt(HttpRequest request);
  absl::Status Refusal(const std::string& name, const HttpResponse& response);
  absl::Status Failure(std::string_view what);

  const std::string url_;
  const std::string region_;
  // Both end with a slash, unless the prefix is empty.
  const std::string root_;
  const std::string prefix_;
  const absl::Duration patience_;
  Metrics& metrics_;
  Waits waits_{"the object store " + url_};
  Http http_;
  AwsKeySource keys_{http_, region_};

  Mutex mu_;
  absl::Status outage_ ABSL_GUARDED_BY(mu_);
  absl::Time outage_until_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
};

}  // namespace shardkeep::server
