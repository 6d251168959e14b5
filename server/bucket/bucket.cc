#include "server/bucket/bucket.h"

#include <algorithm>
#include <pugixml.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/clock.h"
#include "common/status.h"
#include "common/text.h"
#include "server/base/logging.h"

namespace shardkeep::server {
namespace {

constexpr absl::Duration kFirstPause = absl::Milliseconds(50);
constexpr absl::Duration kLongestPause = absl::Seconds(4);
// Keys may have 1,024 bytes, and the longest name takes 71.
constexpr size_t kMaxPrefixBytes = 900;
constexpr char kWriterHeader[] = "x-amz-meta-writer";

// Releases of libcurl differ in how they sign a path that needs escaping.
bool IsPlain(absl::string_view component) {
  return !component.empty() && component != "." && component != ".." &&
         std::ranges::all_of(component, [](char c) {
           return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '-';
         });
}

std::string RegionOf(const BucketOptions& options) {
  for (const std::string& region :
       {options.region, Environment("AWS_REGION"), Environment("AWS_DEFAULT_REGION")}) {
    if (!region.empty()) return region;
  }
  return "us-east-1";
}

std::string RootOf(const BucketOptions& options, const std::string& name) {
  if (!options.endpoint.empty()) {
    return fmt::format("{}/{}/", std::string(absl::StripSuffix(options.endpoint, "/")), name);
  }
  const std::string host = fmt::format("s3.{}.amazonaws.com", RegionOf(options));
  // AWS's certificate covers a name with no dots only.
  return name.find('.') == std::string::npos ? fmt::format("https://{}.{}/", name, host)
                                             : fmt::format("https://{}/{}/", host, name);
}

// 409 answers a conditional PUT that raced with another request for its key.
bool IsWorthRetrying(const HttpResponse& response) {
  const int64_t code = response.code;
  return code == 408 || code == 409 || code == 429 || (code >= 500 && code != 501) ||
         (code == 400 && response.XmlText("Error/Code") == "RequestTimeout");
}

std::string Describe(const HttpResponse& response) {
  const std::string code = response.XmlText("Error/Code");
  if (code.empty()) return fmt::format("HTTP {}", response.code);
  return fmt::format("HTTP {} {} ({})", response.code, Printable(Shorten(code, 100)),
                     Printable(Shorten(response.XmlText("Error/Message"), 300)));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Bucket>> Bucket::Open(const BucketOptions& options,
                                                     Metrics& metrics) {
  absl::string_view path = absl::StripSuffix(options.url, "/");
  const bool is_s3 = absl::ConsumePrefix(&path, "s3://");
  const std::vector<absl::string_view> components = absl::StrSplit(path, '/');
  if (!is_s3 || !std::ranges::all_of(components, IsPlain)) {
    return InvalidArgument(
        "{} is not s3://BUCKET or s3://BUCKET/PREFIX, in letters, digits, '.', '_' and '-'",
        Quote(options.url));
  }
  RETURN_IF_ERROR(CheckLimit("bytes in a bucket and prefix", path.size(), kMaxPrefixBytes));
  if (!options.endpoint.empty() && !options.endpoint.starts_with("http://") &&
      !options.endpoint.starts_with("https://")) {
    return InvalidArgument("the endpoint {} must begin with https:// or http://",
                           Quote(options.endpoint));
  }
  if (!IsPlain(RegionOf(options))) {
    return InvalidArgument("{} is not a region", Quote(RegionOf(options)));
  }
  const std::string name(components.front());
  return std::make_unique<Bucket>(options, name, (std::string(path) + "/").substr(name.size() + 1),
                                  metrics);
}

Bucket::Bucket(const BucketOptions& options, const std::string& name, std::string prefix,
               Metrics& metrics)
    : url_(options.url),
      region_(RegionOf(options)),
      root_(RootOf(options, name)),
      prefix_(std::move(prefix)),
      patience_(options.patience),
      metrics_(metrics) {}

absl::StatusOr<HttpResponse> Bucket::Attempt(HttpRequest request) {
  ASSIGN_OR_RETURN(const AwsKeys keys, keys_.Get());
  request.region = region_;
  request.key_id = keys.id;
  request.secret = keys.secret;
  // An upload carries a CRC, which costs far less than a SHA-256.
  request.headers.emplace_back("x-amz-content-sha256: UNSIGNED-PAYLOAD");
  if (!keys.session_token.empty()) {
    request.headers.push_back("x-amz-security-token: " + keys.session_token);
  }
  ++metrics_.object_store_requests;
  ASSIGN_OR_RETURN(HttpResponse response, http_.Perform(request));
  if (IsWorthRetrying(response)) return absl::UnavailableError(Describe(response));
  return response;
}

absl::StatusOr<HttpResponse> Bucket::Send(const HttpRequest& request) {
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
  return Failure(fmt::format("{}: {}", name, Describe(response)));
}

absl::Status Bucket::Failure(std::string_view what) {
  ++metrics_.object_store_failures;
  Log(Level::kError, "the object store failed", {{"error", what}});
  return Error({Reason::kObjectStore}, "the object store {}: {}", url_, what);
}

absl::Status Bucket::PutIfAbsent(const std::string& name, const HttpBody& body, uint32_t crc32) {
  const std::string writer = fmt::format("{:016x}", RandomId());
  ASSIGN_OR_RETURN(
      const HttpResponse response,
      Send({.method = "PUT",
            .url = UrlOf(name),
            .headers = {"if-none-match: *",
                        "x-amz-checksum-crc32: " + absl::Base64Escape(BigEndian(crc32).substr(4)),
                        fmt::format("{}: {}", kWriterHeader, writer)},
            .body = body}));
  if (response.ok()) return absl::OkStatus();
  if (response.code != 412) return Failure(fmt::format("{}: {}", name, Describe(response)));
  // An earlier attempt may have landed and lost its reply.
  const absl::StatusOr<Tail> found = GetTail(name, 1);
  if (!found.ok() && !absl::IsNotFound(found.status())) return found.status();
  if (found.ok() && found->writer == writer) return absl::OkStatus();
  return Error(absl::StatusCode::kAlreadyExists, "{} exists already", name);
}

absl::StatusOr<Bucket::Tail> Bucket::GetTail(const std::string& name, int64_t bytes) {
  ASSIGN_OR_RETURN(HttpResponse response,
                   Send({.url = UrlOf(name), .headers = {fmt::format("range: bytes=-{}", bytes)}}));
  if (response.code == 416) return Tail();  // An empty object has no range.
  if (!response.ok()) return Refusal(name, response);
  Tail tail{std::ssize(response.body), std::move(response.body), response.headers[kWriterHeader]};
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
      fmt::format("range: bytes={}-{}", offset_bytes, offset_bytes + std::ssize(out) - 1);
  ASSIGN_OR_RETURN(const HttpResponse response,
                   Send({.url = UrlOf(name), .headers = {range}, .into = out}));
  if (!response.ok() && response.code != 416) return Refusal(name, response);
  return response.filled_bytes == out.size() ? absl::OkStatus() : Damaged("{} is cut short", name);
}

absl::StatusOr<std::vector<FileInfo>> Bucket::List(std::string_view folder) {
  const std::string start = fmt::format("{}{}/", prefix_, folder);
  std::vector<FileInfo> found;
  for (std::string resume;;) {
    // libcurl 7.88 signs the query as it is given, so it must be in order already.
    ASSIGN_OR_RETURN(
        const HttpResponse response,
        Send({.url = fmt::format("{}?{}list-type=2&prefix={}", root_, resume, UrlEscape(start))}));
    if (!response.ok()) return Failure(fmt::format("{}/: {}", folder, Describe(response)));
    pugi::xml_document document;
    const bool parsed = document.load_buffer(response.body.data(), response.body.size());
    const pugi::xml_node page = document.child("ListBucketResult");
    const bool more = page.child("IsTruncated").text().as_bool();
    const std::string_view token = page.child_value("NextContinuationToken");
    if (!parsed || page.empty() || (more && token.empty())) {
      return Failure("its listing is malformed");
    }
    for (const pugi::xml_node object : page.children("Contents")) {
      const std::string_view key = object.child_value("Key");
      // Consoles show a folder by making an object of its name.
      if (!key.starts_with(start) || key.ends_with('/')) continue;
      found.push_back(
          {std::string(key.substr(prefix_.size())), object.child("Size").text().as_llong()});
    }
    if (!more) return found;
    resume = fmt::format("continuation-token={}&", UrlEscape(token));
  }
}

absl::Status Bucket::Delete(const std::string& name) {
  ASSIGN_OR_RETURN(const HttpResponse response, Send({.method = "DELETE", .url = UrlOf(name)}));
  const absl::Status deleted = response.ok() ? absl::OkStatus() : Refusal(name, response);
  return absl::IsNotFound(deleted) ? absl::OkStatus() : deleted;
}

}  // namespace shardkeep::server
