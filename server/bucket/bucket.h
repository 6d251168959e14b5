// The few S3 operations that a store needs, each retried until the bucket gives a real answer.
//
// NOT_FOUND means that the bucket said that the key is absent. Anything else that goes wrong, a
// refusal included, is Reason::kObjectStore, and so is never taken for lost data.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/base/metrics.h"
#include "server/base/waits.h"
#include "server/bucket/bucket_options.h"
#include "server/bucket/signing.h"
#include "server/storage/file_system.h"

namespace shardkeep::server {

// Thread-safe. Names are relative to the prefix.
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
  Bucket(const BucketOptions& options, BucketAddress address, Metrics& metrics);

  // ALREADY_EXISTS only if another call made it. After Reason::kObjectStore the object may exist,
  // or appear later.
  //
  // The upload carries the body's MD5, without which SeaweedFS may keep one that broke off. MD5 is
  // slow for bulk data, so a caller may give the `crc32` instead. A provider that ignores it may
  // then keep a part of the body, and the call fails.
  absl::Status PutIfAbsent(const std::string& name, const HttpBody& body,
                           std::optional<uint32_t> crc32 = std::nullopt);
  // Up to the last `bytes` of an object.
  absl::StatusOr<Tail> GetTail(const std::string& name, int64_t bytes);
  // Fills all of `out`. DATA_LOSS if the object ends sooner.
  absl::Status GetRange(const std::string& name, int64_t offset_bytes, MutableBytes out);
  // In no promised order.
  absl::StatusOr<std::vector<FileInfo>> List(std::string_view folder);
  // OK if it is absent.
  absl::Status Delete(const std::string& name);

  // Where its requests go.
  std::string Describe() const;
  absl::StatusOr<std::string> SourceOfCredentials();
  // Empty unless the bucket is known to keep deleted objects for good. It asks only once.
  std::string VersioningWarning();

  const Waits& waits() const { return waits_; }

 private:
  // Gives the first response that is not worth retrying.
  absl::StatusOr<HttpResponse> Send(const BucketRequest& request);
  absl::StatusOr<HttpResponse> Attempt(const BucketRequest& request);
  // Those that make a PUT conditional, checked and encrypted.
  absl::StatusOr<std::map<std::string, std::string>> HeadersOfPut(
      const HttpBody& body, std::optional<uint32_t> crc32) const;
  absl::Status Refusal(const std::string& name, const HttpResponse& response);
  absl::Status Failure(std::string_view what);

  const std::string url_;
  const BucketAddress address_;
  const std::string kms_key_;
  const absl::Duration patience_;
  Metrics& metrics_;
  Waits waits_{"the object store " + url_};
  Http http_{address_.ca_file};
  CredentialChain credentials_{http_, address_};

  Mutex mu_;
  absl::Status outage_ ABSL_GUARDED_BY(mu_);
  absl::Time outage_until_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
};

}  // namespace shardkeep::server
