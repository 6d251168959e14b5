// Serving GET and HEAD, with libmicrohttpd.
//
// Each connection has a thread, so a handler and a stream may block.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/web/http.h"

struct MHD_Daemon;

namespace shardkeep::internal::web {

struct HttpOptions {
  // HOST:PORT. With port 0, the system chooses one.
  std::string address;
  // Both or neither.
  std::string tls_cert_file = {};
  std::string tls_key_file = {};
};

class HttpServer {
 public:
  using Handler = std::function<Response(const Request&)>;

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const HttpOptions& options,
                                                           Handler handler);
  // Breaks every connection, and waits for its thread.
  ~HttpServer();
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;

  // Such as "http://127.0.0.1:7080".
  const std::string& url() const { return url_; }

 private:
  explicit HttpServer(Handler handler) : handler_(std::move(handler)) {}

  Handler handler_;
  std::string certificate_;
  std::string key_;
  std::string url_;
  MHD_Daemon* daemon_ = nullptr;
};

}  // namespace shardkeep::internal::web
