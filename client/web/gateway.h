// The read-only HTTP gateway: who may ask, and which route answers.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/web/http_server.h"
#include "client/web/hub.h"
#include "common/mutex.h"

namespace shardkeep::internal::web {

struct GatewayOptions {
  HttpOptions http;
  // The names that a Host header may give, besides IP addresses, "localhost" and the name that it
  // listens on. "*" allows any.
  std::vector<std::string> allowed_hosts = {};
  // Listen beyond loopback although the server asks for no token.
  bool insecure = false;
  // What the page tells users to connect to.
  std::string server;
  // Makes a client of that server with a caller's token, which may be empty.
  std::function<absl::StatusOr<Client>(const std::string& token)> connect;
  absl::Duration timeout;
  Warn warn;
};

// It serves until it is destroyed. The server need not be running.
class Gateway {
 public:
  static absl::StatusOr<std::unique_ptr<Gateway>> Start(GatewayOptions options);

  const std::string& url() const { return http_->url(); }

 private:
  explicit Gateway(GatewayOptions options) : options_(std::move(options)) {}

  Response Answer(const Request& request);
  absl::Status CheckHost(const std::string& header) const;
  // That listening where it does gives nobody a right that the server would not.
  absl::Status CheckExposure(const CallOptions& call);
  absl::StatusOr<Caller> CallerOf(const Request& request, bool is_download);

  GatewayOptions options_;
  bool needs_tokens_ = false;
  Mutex mu_;
  absl::Time asked_for_token_at_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  Revisions revisions_;
  std::unique_ptr<HttpServer> http_;  // Last, so that its threads end first.
};

}  // namespace shardkeep::internal::web
