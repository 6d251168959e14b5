// Dialling a server, as clients and data servers both do.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace grpc {
class Channel;
class ChannelCredentials;
}  // namespace grpc

namespace shardkeep {

class Tether;

absl::Status ValidateHostPort(const std::string& address);

// PEM files, each of which may be empty.
struct TlsFiles {
  std::string ca;
  std::string cert;
  std::string key;
};

// With nothing, there is no TLS.
absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ChannelCredentials(
    const std::optional<TlsFiles>& tls);

struct Destination {
  // HOST:PORT or unix:PATH.
  std::string address;
  // If not empty, the server's certificate must be for this address's host instead.
  std::string certified_as = {};
  // A connection is given up after about this long without a sign of life.
  absl::Duration longest_silence = absl::Seconds(50);
};

// A channel with a connection of its own.
struct Line {
  std::shared_ptr<grpc::Channel> channel;
  std::shared_ptr<Tether> tether;
};

Line Dial(const Destination& destination,
          const std::shared_ptr<grpc::ChannelCredentials>& credentials);

}  // namespace shardkeep
