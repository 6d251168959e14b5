// TLS for the direct channel, from the same files that gRPC is given.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "transport/channel.h"

struct ssl_ctx_st;
struct ssl_st;

namespace shardkeep {

using TlsSession = std::unique_ptr<ssl_st, void (*)(ssl_st*)>;

// Thread-safe. It speaks only TLS 1.3.
class TlsContext {
 public:
  // With `files.ca`, a client needs a certificate from one of those authorities.
  static absl::StatusOr<TlsContext> ForServer(const TlsFiles& files);
  // Without `files.ca`, it trusts the authorities that gRPC would.
  static absl::StatusOr<TlsContext> ForClient(const TlsFiles& files);

  TlsSession Accept() const;
  // The server's certificate must be for `host`, which is a name or an IP address.
  absl::StatusOr<TlsSession> Connect(const std::string& host) const;

 private:
  explicit TlsContext(std::shared_ptr<ssl_ctx_st> context) : context_(std::move(context)) {}

  std::shared_ptr<ssl_ctx_st> context_;
};

// Takes this thread's latest error from OpenSSL. It is UNAVAILABLE.
absl::Status TlsError();

}  // namespace shardkeep
