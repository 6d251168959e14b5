#include "client/operations/addresses.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

constexpr std::string_view kScheme = "shardkeep://";
// Anything lower is more likely the minutes of a time of day, or a version.
constexpr int kLowestPort = 80;

std::string PercentDecoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    const std::string digits(text.substr(i + 1, 2));
    if (text[i] == '%' && digits.size() == 2 && std::ranges::all_of(digits, absl::ascii_isxdigit)) {
      decoded += FromHex(digits);
      i += 2;
    } else {
      decoded += text[i];
    }
  }
  return decoded;
}

bool LooksLikeAddress(std::string_view text) {
  const size_t colon = text.rfind(':');
  int port = 0;
  if (colon == std::string_view::npos ||
      !absl::SimpleAtoi(std::string(text.substr(colon + 1)), &port) || port < kLowestPort ||
      port > UINT16_MAX) {
    return false;
  }
  const std::string_view host = text.substr(0, colon);
  return host.ends_with(']') || std::ranges::all_of(host, [](char c) {
           return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_';
         });
}

}  // namespace

std::optional<Url> ParseUrl(std::string_view text) {
  if (!text.starts_with(kScheme)) return std::nullopt;
  text.remove_prefix(kScheme.size());
  const size_t slash = std::min(text.find('/'), text.size());
  return Url{PercentDecoded(text.substr(0, slash)),
             std::string(text.substr(std::min(slash + 1, text.size())))};
}

std::string AddressWarning(const Client& client, std::string_view name, const CallOptions& call) {
  // Such as shardkeep:/HOST:PORT/RUN/NAME, which is what pathlib leaves of a URL.
  const bool has_scheme = ProjectOf(name).ends_with(':');
  if (!has_scheme && !LooksLikeAddress(ProjectOf(name))) return "";
  const absl::StatusOr<CheckpointName> parsed = CheckpointName::Parse(name);
  if (!parsed.ok() || !absl::IsNotFound(client.Get(parsed->Latest().full(), call).status()))
    return "";
  return fmt::format(
      "{} is a new run on this server, although its name begins like an address; "
      "to name another server, write {}{}",
      Quote(parsed->run()), kScheme, has_scheme ? "HOST:PORT/RUN/NAME" : Printable(name));
}

}  // namespace shardkeep::internal
