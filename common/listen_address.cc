#include "common/listen_address.h"

#include <arpa/inet.h>

#include "absl/strings/numbers.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep {

absl::StatusOr<ListenAddress> ListenAddress::Parse(const std::string& text) {
  const size_t colon = text.rfind(':');
  uint32_t port = 0;
  if (colon == std::string::npos || colon == 0 ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) || port > UINT16_MAX) {
    return InvalidArgument("cannot listen on {}: give HOST:PORT", Quote(text));
  }
  return ListenAddress{text.substr(0, colon), static_cast<uint16_t>(port)};
}

std::string ListenAddress::BareHost() const {
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

bool ListenAddress::IsLoopback() const {
  in_addr ip{};
  if (inet_pton(AF_INET, host.c_str(), &ip) == 1) return ntohl(ip.s_addr) >> 24 == IN_LOOPBACKNET;
  return host == "localhost" || host == "[::1]";
}

}  // namespace shardkeep
