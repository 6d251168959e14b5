#include "server/bucket/bucket.h"

#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <pugixml.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "common/clock.h"
#include "common/status.h"
#include "common/text.h"
#include "server/base/logging.h"

namespace shardkeep::server {
namespace {

constexpr absl::Duration kFirstPause = absl::Milliseconds(50);
constexpr absl::Duration kLongestPause = absl::Seconds(4);
constexpr char kWriterHeader[] = "meta-writer";

// 409 answers a conditional PUT that raced with another request for its key.
bool IsWorthRetrying(const HttpResponse& response) {
  const int64_t code = response.code;
  return code == 408 || code == 409 || code == 429 || (code >= 500 && code != 501) ||
         (code == 400 && response.XmlText("Error/Code") == "RequestTimeout");
}

// What to change, if the refusal shows that.
std::string RemedyFor(const HttpResponse& response, const std::string& code) {
  if (code == "PathStyleRequestNotAllowed" || code == "SecondLevelDomainForbidden") {
    return "; give --s3-addressing virtual";
  }
  if (code == "SignatureDoesNotMatch" || code == "InvalidAccessKeyId") {
    return "; check the key and its secret, and that they are for this endpoint";
  }
  if (code == "RequestTimeTooSkewed") return "; set this host's clock";
  const auto header = response.headers.find("x-amz-bucket-region");
  const std::string region =
      header == response.headers.end() ? response.XmlText("Error/Region") : header->second;
  const bool is_elsewhere = response.code / 100 == 3 || code == "AuthorizationHeaderMalformed" ||
                            code == "IllegalLocationConstraintException";
  if (!is_elsewhere || region.empty()) return "";
  return "; the bucket is in another region, so give --s3-region " +
         Printable(Shorten(region, 100));
}

std::string Explain(const HttpResponse& response) {
  const std::string code = response.XmlText("Error/Code");
  if (code.empty()) return fmt::format("HTTP {}{}", response.code, RemedyFor(response, code));
  return fmt::format("HTTP {} {} ({}){}", response.code, Printable(Shorten(code, 100)),
                     Printable(Shorten(response.XmlText("Error/Message"), 300)),
                     RemedyFor(response, code));
}

absl::StatusOr<std::string> Md5Of(const HttpBody& body) {
  // It is only a checksum, so a host in FIPS mode may take it from OpenSSL's default provider.
  const std::unique_ptr<EVP_MD, void (*)(EVP_MD*)> md5(EVP_MD_fetch(nullptr, "MD5", "-fips"),
                                                       EVP_MD_free);
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> state(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  if (!md5 || EVP_DigestInit_ex(state.get(), md5.get(), nullptr) != 1) {
    return absl::InternalError("OpenSSL has no MD5, which uploads need; load its default provider");
  }
  const std::shared_ptr<std::byte[]> buffer = TakeFrameBuffer();
  for (int64_t done = 0; done < body.size_bytes; done += kPieceBytes) {
    const MutableBytes part(buffer.get(), std::min(kPieceBytes, body.size_bytes - done));
    RETURN_IF_ERROR(body.read(done, part));
    EVP_DigestUpdate(state.get(), part.data(), part.size());
  }
  std::array<unsigned char, 16> digest{};
  EVP_DigestFinal_ex(state.get(), digest.data(), nullptr);
  return std::string(digest.begin(), digest.end());
}

// Whether a lifecycle has a rule that deletes old versions under `prefix`, in AWS's or Google's
// form.
bool ExpiresOldVersions(const std::string& lifecycle, const std::string& prefix) {
  pugi::xml_document document;
  document.load_buffer(lifecycle.data(), lifecycle.size());
  return std::ranges::any_of(document.first_child().children("Rule"), [&](pugi::xml_node rule) {
    const auto has = [&](const char* query) { return !rule.select_node(query).node().empty(); };
    const bool deletes = has("self::*[Status='Enabled']/NoncurrentVersionExpiration") ||
                         has("self::*[Action/Delete]/Condition[DaysSinceNoncurrentTime or "
                             "NumberOfNewerVersions or IsLive='false']");
    return deletes && prefix.starts_with(rule.select_node(".//Prefix").node().child_value());
  });
}

}  // namespace

absl::StatusOr<std::unique_ptr<Bucket>> Bucket::Open(const BucketOptions& options,
                                                     Metrics& metrics) {
  ASSIGN_OR_RETURN(BucketAddress address, BucketAddress::Resolve(options));
  if (!address.doubt.empty()) Log(Level::kWarning, address.doubt);
  if (!std::ranges::all_of(options.kms_key, absl::ascii_isgraph)) {
    return InvalidArgument("{} is not the name of a key", Quote(options.kms_key));
  }
  return std::make_unique<Bucket>(options, std::move(address), metrics);
}

Bucket::Bucket(const BucketOptions& options, BucketAddress address, Metrics& metrics)
    : url_(options.url),
      address_(std::move(address)),
      kms_key_(options.kms_key),
      patience_(options.patience),
      metrics_(metrics) {}

std::string Bucket::Describe() const {
  return fmt::format("{} at {}{}{}, in the region {}", url_, address_.scheme, address_.host,
                     address_.root, address_.region);
}

absl::StatusOr<std::string> Bucket::SourceOfCredentials() {
  ASSIGN_OR_RETURN(const Credentials credentials, credentials_.Get());
  return credentials.source;
}

std::string Bucket::VersioningWarning() {
  const absl::StatusOr<HttpResponse> versioning = Attempt({.query = {{"versioning", ""}}});
  if (!versioning.ok() || versioning->XmlText("VersioningConfiguration/Status") != "Enabled")
    return "";
  const absl::StatusOr<HttpResponse> rules = Attempt({.query = {{"lifecycle", ""}}});
  if (rules.ok() && ExpiresOldVersions(rules->body, address_.prefix)) return "";
  return "the bucket has versioning on, so it keeps and bills what gc reports as freed, unless a "
         "lifecycle rule expires noncurrent versions; no such rule could be seen";
}

absl::StatusOr<HttpResponse> Bucket::Attempt(const BucketRequest& request) {
  ASSIGN_OR_RETURN(const Credentials credentials, credentials_.Get());
  ++metrics_.object_store_requests;
  ASSIGN_OR_RETURN(HttpResponse response,
                   http_.Perform(Sign(request, address_, credentials, absl::Now())));
  const bool has_expired =
      response.code == 401 ||
      (response.code == 400 && response.XmlText("Error/Code") == "ExpiredToken");
  if (has_expired && !credentials.token.empty()) {
    credentials_.RenewEarly(credentials);
    return absl::UnavailableError(Explain(response));
  }
  if (IsWorthRetrying(response)) return absl::UnavailableError(Explain(response));
  return response;
}

absl::StatusOr<HttpResponse> Bucket::Send(const BucketRequest& request) {
  const Clock& clock = Clock::Real();
  if (const MutexLock lock(mu_); clock.Steady() < outage_until_) return outage_;
  const Waits::Scope waiting(waits_);
  absl::Time give_up_at = absl::InfiniteFuture();
  for (absl::Duration pause = kFirstPause;; pause = std::min(2 * pause, kLongestPause)) {
    absl::StatusOr<HttpResponse> response = Attempt(request);
    if (response.ok()) return response;
    if (!absl::IsUnavailable(response.status())) return Failure(Message(response.status()));
    const absl::Time now = clock.Steady();
    give_up_at = std::min(give_up_at, now + patience_);
    if (now >= give_up_at) {
      // Calls that queued behind this one would otherwise each wait as long again, in turn.
      const MutexLock lock(mu_);
      outage_until_ = now + patience_ / 20;
      return outage_ = Failure(fmt::format("it has been failing for {}: {}",
                                           absl::FormatDuration(patience_),
                                           Printable(Message(response.status()))));
    }
    ++metrics_.object_store_retries;
    const double jitter = 0.5 + static_cast<double>(RandomId() % 1000) / 2000;
    absl::SleepFor(std::min(pause * jitter, give_up_at - now));
  }
}

absl::Status Bucket::Refusal(const std::string& name, const HttpResponse& response) {
  // A missing bucket is a 404 too.
  if (response.XmlText("Error/Code") == "NoSuchKey") return NotFound("{} does not exist", name);
  return Failure(fmt::format("{}: {}", name, Explain(response)));
}

absl::Status Bucket::Failure(std::string_view what) {
  ++metrics_.object_store_failures;
  Log(Level::kError, "the object store failed", {{"error", what}});
  return Error({Reason::kObjectStore}, "the object store {}: {}", url_, what);
}

absl::StatusOr<std::map<std::string, std::string>> Bucket::HeadersOfPut(
    const HttpBody& body, std::optional<uint32_t> crc32) const {
  std::map<std::string, std::string> headers;
  // Google knows no CRC-32, and some providers refuse two checksums at once.
  if (crc32 && !address_.is_google) {
    headers["x-amz-checksum-crc32"] = absl::Base64Escape(BigEndian(*crc32).substr(4));
  } else {
    ASSIGN_OR_RETURN(const std::string md5, Md5Of(body));
    headers["content-md5"] = absl::Base64Escape(md5);
  }
  if (address_.is_google) {
    headers["x-goog-if-generation-match"] = "0";  // It applies If-None-Match only to reads.
    if (!kms_key_.empty()) headers["x-goog-encryption-kms-key-name"] = kms_key_;
    return headers;
  }
  headers["if-none-match"] = "*";
  if (kms_key_.empty()) return headers;
  headers["x-amz-server-side-encryption"] = "aws:kms";
  headers["x-amz-server-side-encryption-aws-kms-key-id"] = kms_key_;
  return headers;
}

absl::Status Bucket::PutIfAbsent(const std::string& name, const HttpBody& body,
                                 std::optional<uint32_t> crc32) {
  const std::string writer = fmt::format("{:016x}", RandomId());
  BucketRequest request{.method = "PUT", .key = address_.prefix + name, .body = body};
  ASSIGN_OR_RETURN(request.headers, HeadersOfPut(body, crc32));
  request.headers[address_.Header(kWriterHeader)] = writer;
  ASSIGN_OR_RETURN(const HttpResponse response, Send(request));
  if (response.ok()) return absl::OkStatus();
  if (response.code != 412) return Failure(fmt::format("{}: {}", name, Explain(response)));
  // An earlier attempt may have landed and lost its reply.
  const absl::StatusOr<Tail> found = GetTail(name, 1);
  if (!found.ok() && !absl::IsNotFound(found.status())) return found.status();
  const bool is_ours = found.ok() && found->writer == writer;
  if (is_ours && found->size_bytes == body.size_bytes) return absl::OkStatus();
  // An empty object does not show its writer, and nobody stores one on purpose.
  if (is_ours || (found.ok() && found->size_bytes == 0)) {
    return Failure(name + ": it kept the beginning of an upload that broke off");
  }
  return Error(absl::StatusCode::kAlreadyExists, "{} exists already", name);
}

absl::StatusOr<Bucket::Tail> Bucket::GetTail(const std::string& name, int64_t bytes) {
  ASSIGN_OR_RETURN(HttpResponse response,
                   Send({.key = address_.prefix + name,
                         .headers = {{"range", fmt::format("bytes=-{}", bytes)}}}));
  if (response.code == 416) return Tail();  // An empty object has no range.
  if (!response.ok()) return Refusal(name, response);
  Tail tail{std::ssize(response.body), std::move(response.body),
            response.headers[address_.Header(kWriterHeader)]};
  const std::string& range = response.headers["content-range"];  // bytes FIRST-LAST/SIZE
  if (response.code == 206 &&
      (!absl::SimpleAtoi(range.substr(range.find('/') + 1), &tail.size_bytes) ||
       std::ssize(tail.bytes) != std::min(bytes, tail.size_bytes))) {
    return Failure(name + ": it answered with another range than was asked for");
  }
  return tail;
}

absl::Status Bucket::GetRange(const std::string& name, int64_t offset_bytes, MutableBytes out) {
  const std::string range =
      fmt::format("bytes={}-{}", offset_bytes, offset_bytes + std::ssize(out) - 1);
  ASSIGN_OR_RETURN(
      const HttpResponse response,
      Send({.key = address_.prefix + name, .headers = {{"range", range}}, .into = out}));
  if (!response.ok() && response.code != 416) return Refusal(name, response);
  return response.filled_bytes == out.size() ? absl::OkStatus() : Damaged("{} is cut short", name);
}

absl::StatusOr<std::vector<FileInfo>> Bucket::List(std::string_view folder) {
  const std::string start = fmt::format("{}{}/", address_.prefix, folder);
  BucketRequest request{.query = {{"encoding-type", "url"}, {"list-type", "2"}, {"prefix", start}}};
  std::vector<FileInfo> found;
  for (;;) {
    ASSIGN_OR_RETURN(const HttpResponse response, Send(request));
    if (!response.ok() && response.XmlText("Error/Code") != "NoSuchKey") {
      return Failure(fmt::format("{}/: {}", folder, Explain(response)));
    }
    pugi::xml_document document;
    const bool parsed = document.load_buffer(response.body.data(), response.body.size());
    const pugi::xml_node page = document.child("ListBucketResult");
    if (!parsed || page.empty()) {
      return Failure(
          "its listing is malformed; if the endpoint ends with the bucket, leave its name out");
    }
    const bool is_escaped = std::string_view(page.child_value("EncodingType")) == "url";
    std::string key;
    for (const pugi::xml_node object : page.children("Contents")) {
      key = is_escaped ? UrlUnescape(object.child_value("Key")) : object.child_value("Key");
      // Passing over such a key could make a store look empty.
      if (!key.starts_with(start))
        return Failure("its listing has a key outside the prefix: " + Quote(key));
      if (key.ends_with('/')) continue;  // Consoles show a folder by making an object of its name.
      found.push_back({key.substr(address_.prefix.size()), object.child("Size").text().as_llong()});
    }
    if (!page.child("IsTruncated").text().as_bool()) return found;
    // A page can be empty, as among a versioned bucket's deleted keys. Only its token leads on.
    const std::string from = key.empty() ? page.child_value("NextContinuationToken") : key;
    if (!key.empty()) request.query.erase("continuation-token");
    std::string& place = request.query[key.empty() ? "continuation-token" : "start-after"];
    if (from.empty() || std::exchange(place, from) == from)
      return Failure("its listing is malformed");
  }
}

absl::Status Bucket::Delete(const std::string& name) {
  ASSIGN_OR_RETURN(const HttpResponse response,
                   Send({.method = "DELETE", .key = address_.prefix + name}));
  const absl::Status deleted = response.ok() ? absl::OkStatus() : Refusal(name, response);
  return absl::IsNotFound(deleted) ? absl::OkStatus() : deleted;
}

}  // namespace shardkeep::server
