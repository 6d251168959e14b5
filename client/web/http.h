// Requests and responses, as the gateway's routes see them.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/json.h"
#include "common/bytes.h"

namespace shardkeep::internal::web {

struct Request {
  bool is_head = false;
  // The path's parts between slashes, each decoded. So a part may hold a slash.
  std::vector<std::string> path;
  std::map<std::string, std::string> query;
  // By their names in lower case.
  std::map<std::string, std::string> headers;
  std::map<std::string, std::string> cookies;
  // Whether the caller has hung up. Any thread may ask, for as long as the response lives.
  std::function<bool()> is_abandoned;

  // Each is empty if it was not given.
  std::string Header(const std::string& name) const { return Lookup(headers, name); }
  std::string Parameter(const std::string& name) const { return Lookup(query, name); }
  std::string Cookie(const std::string& name) const { return Lookup(cookies, name); }

 private:
  static std::string Lookup(const std::map<std::string, std::string>& map, const std::string& name);
};

// A body that is made as it is sent.
struct Stream {
  int64_t bytes = 0;
  // Fills some of `out`, and says how much. A failure breaks the connection.
  std::function<absl::StatusOr<size_t>(MutableBytes out)> read = {};
};

struct Response {
  unsigned status = 200;
  // Names and values are printable ASCII.
  std::vector<std::pair<std::string, std::string>> headers = {};
  std::string body = {};
  std::optional<Stream> stream = {};
};

Response JsonResponse(const Json& json);
// With the HTTP status that fits its code, or else with `status`.
Response ErrorResponse(const absl::Status& error);
Response ErrorResponse(unsigned status, const absl::Status& error);

// Escapes all but letters, digits, "-._~" and the characters in `kept`.
std::string PercentEncode(std::string_view text, std::string_view kept = "");

struct ByteRange {
  int64_t offset = 0;
  int64_t bytes = 0;

  friend bool operator==(const ByteRange&, const ByteRange&) = default;
};

// What a Range header asks of a file. It has no bytes if the file has none of them. Nothing means
// the whole file: as RFC 9110 allows, that answers a malformed header and one of several ranges.
std::optional<ByteRange> ParseRange(std::string_view header, int64_t file_bytes);

}  // namespace shardkeep::internal::web
