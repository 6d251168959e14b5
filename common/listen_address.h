// Where a program is told to listen for TCP.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace shardkeep {

struct ListenAddress {
  // A name, an IPv4 address, or an IPv6 address in brackets.
  std::string host;
  uint16_t port = 0;

  // From HOST:PORT.
  static absl::StatusOr<ListenAddress> Parse(const std::string& text);

  // Without brackets.
  std::string BareHost() const;
  // Whether only this machine can reach it. Any name but "localhost" is taken to lead further.
  bool IsLoopback() const;
};

}  // namespace shardkeep
