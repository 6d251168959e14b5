#include "client/web/http.h"

#include <algorithm>
#include <charconv>

#include "absl/strings/ascii.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::web {
namespace {

constexpr size_t kMaxMessageHeaderBytes = 500;

unsigned HttpStatusOf(const absl::Status& error) {
  switch (error.code()) {
    case absl::StatusCode::kInvalidArgument:
      return 400;
    case absl::StatusCode::kUnauthenticated:
      return 401;
    case absl::StatusCode::kPermissionDenied:
      return 403;
    case absl::StatusCode::kNotFound:
      return 404;
    case absl::StatusCode::kAborted:
    case absl::StatusCode::kFailedPrecondition:
      return 409;
    case absl::StatusCode::kCancelled:
    case absl::StatusCode::kDeadlineExceeded:
    case absl::StatusCode::kResourceExhausted:
    case absl::StatusCode::kUnavailable:
      return 503;
    default:
      return 500;
  }
}

// Nothing unless `text` is only digits. A number past 63 bits is past the end of any file.
std::optional<int64_t> Position(std::string_view text) {
  if (text.empty() || text.find_first_not_of("0123456789") != std::string_view::npos) return {};
  int64_t number = INT64_MAX;
  std::from_chars(text.begin(), text.end(), number);
  return number;
}

}  // namespace

std::string Request::Lookup(const std::map<std::string, std::string>& map,
                            const std::string& name) {
  const auto found = map.find(name);
  return found == map.end() ? "" : found->second;
}

Response JsonResponse(const Json& json) {
  return {.headers = {{"Content-Type", "application/json"}}, .body = json.Compact()};
}

Response ErrorResponse(const absl::Status& error) {
  return ErrorResponse(HttpStatusOf(error), error);
}

Response ErrorResponse(unsigned status, const absl::Status& error) {
  Response response = JsonResponse(
      Json::Object{{"error", Message(error)}, {"code", absl::StatusCodeToString(error.code())}});
  response.status = status;
  // The answer to a HEAD has no body, so hub clients look here.
  response.headers.emplace_back(
      "X-Error-Message",
      PercentEncode(Shorten(Message(error), kMaxMessageHeaderBytes), " '\"()*,/:;=[]"));
  if (status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  return response;
}

std::string PercentEncode(std::string_view text, std::string_view kept) {
  std::string out;
  for (const char c : text) {
    const bool is_plain = absl::ascii_isalnum(c) || c == '-' || c == '.' || c == '_' || c == '~';
    if (is_plain || kept.find(c) != std::string_view::npos) {
      out += c;
    } else {
      out += fmt::format("%{:02X}", static_cast<unsigned char>(c));
    }
  }
  return out;
}

std::optional<ByteRange> ParseRange(std::string_view header, int64_t file_bytes) {
  constexpr std::string_view kUnit = "bytes=";
  const size_t dash = header.find('-');
  if (!header.starts_with(kUnit) || dash == std::string_view::npos) return std::nullopt;
  const std::string_view from = header.substr(kUnit.size(), dash - kUnit.size());
  const std::string_view to = header.substr(dash + 1);
  const std::optional<int64_t> first = Position(from);
  const std::optional<int64_t> last = to.empty() ? INT64_MAX : Position(to);
  if (from.empty() && !to.empty() && last) {
    const int64_t bytes = std::min(*last, file_bytes);
    return ByteRange{file_bytes - bytes, bytes};
  }
  if (!first || !last || *last < *first) return std::nullopt;
  if (*first >= file_bytes) return ByteRange{file_bytes, 0};
  return ByteRange{*first, std::min(*last, file_bytes - 1) - *first + 1};
}

}  // namespace shardkeep::internal::web
