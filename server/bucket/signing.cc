#include "server/bucket/signing.h"

#include <fmt/core.h>
#include <openssl/hmac.h>

#include <array>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "common/digest.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::server {
namespace {

constexpr char kUnsignedPayload[] = "UNSIGNED-PAYLOAD";

std::string HmacSha256(const std::string& key, const std::string& text) {
  std::array<unsigned char, 32> code{};
  CHECK(HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
             reinterpret_cast<const unsigned char*>(text.data()), text.size(), code.data(),
             nullptr) != nullptr);
  return {code.begin(), code.end()};
}

// `target` is the path and the query, on a line each.
std::string Authorization(const BucketRequest& request, const std::string& target,
                          const BucketAddress& address, const Credentials& credentials,
                          const std::string& time) {
  std::string lines;
  std::vector<std::string> names;
  for (const auto& [name, value] : request.headers) {
    lines += fmt::format("{}:{}\n", name, value);
    names.push_back(name);
  }
  const std::string listed = absl::StrJoin(names, ";");
  const std::string canonical =
      fmt::format("{}\n{}\n{}\n{}\n{}", request.method, target, lines, listed, kUnsignedPayload);

  const std::string version = address.is_google ? "GOOG4" : "AWS4";
  const std::vector<std::string> steps = {time.substr(0, 8), address.region,
                                          address.is_google ? "storage" : "s3",
                                          address.is_google ? "goog4_request" : "aws4_request"};
  const std::string scope = absl::StrJoin(steps, "/");
  std::string key = version + credentials.secret;
  for (const std::string& step : steps) key = HmacSha256(key, step);
  const std::string signature = HmacSha256(
      key, fmt::format("{}-HMAC-SHA256\n{}\n{}\n{}", version, time, scope, Hex(Sha256(canonical))));
  return fmt::format("{}-HMAC-SHA256 Credential={}/{}, SignedHeaders={}, Signature={}", version,
                     credentials.id, scope, listed, Hex(signature));
}

}  // namespace

HttpRequest Sign(BucketRequest request, const BucketAddress& address,
                 const Credentials& credentials, absl::Time now) {
  const std::string path =
      address.root + absl::StrReplaceAll(UrlEscape(request.key), {{"%2F", "/"}});
  std::string query;
  for (const auto& [name, value] : request.query) {
    query += fmt::format("{}{}={}", query.empty() ? "" : "&", name, UrlEscape(value));
  }
  std::map<std::string, std::string>& headers = request.headers;
  headers["host"] = address.host;
  if (credentials.id.empty()) {
    headers["authorization"] = "Bearer " + credentials.token;
  } else {
    const std::string time = absl::FormatTime("%Y%m%dT%H%M%SZ", now, absl::UTCTimeZone());
    headers[address.Header("date")] = time;
    headers[address.Header("content-sha256")] = kUnsignedPayload;
    if (!credentials.token.empty()) headers[address.Header("security-token")] = credentials.token;
    headers.emplace("authorization",
                    Authorization(request, path + "\n" + query, address, credentials, time));
  }

  HttpRequest http{.method = std::move(request.method),
                   .url = address.scheme + address.host + path + (query.empty() ? "" : "?" + query),
                   .headers = {},
                   .body = std::move(request.body),
                   .into = request.into};
  for (const auto& [name, value] : headers) {
    http.headers.push_back(fmt::format("{}: {}", name, value));
  }
  return http;
}

}  // namespace shardkeep::server
