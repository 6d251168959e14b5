#include "client/web/http_server.h"

#include <microhttpd.h>
#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "common/listen_address.h"
#include "common/owned_fd.h"
#include "common/status.h"
#include "common/text.h"
#include "transport/credentials.h"

namespace shardkeep::internal::web {
namespace {

constexpr unsigned kMaxConnections = 1024;
// Without a byte in either direction, while it is the caller's turn.
constexpr unsigned kIdleSeconds = 60;
// A request's line and headers have to fit in this, beside those of the response.
constexpr size_t kConnectionBytes = 64 << 10;
constexpr size_t kSendBytes = 256 << 10;

// On every response. Nothing that the gateway sends can run a script that is not the page's own.
constexpr std::pair<const char*, const char*> kGuardHeaders[] = {
    {"Content-Security-Policy",
     "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
     "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
     "require-trusted-types-for 'script'"},
    {"X-Content-Type-Options", "nosniff"},
    {"Cross-Origin-Resource-Policy", "same-origin"},
    {"Referrer-Policy", "no-referrer"},
    {"Cache-Control", "no-store"}};

using Fields = std::map<std::string, std::string>;

std::string PercentDecode(std::string text) {
  text.resize(MHD_http_unescape(text.data()));
  return text;
}

// The library would decode the whole path at once, and lose which slashes were escaped.
size_t LeaveEncoded(void* /*unused*/, MHD_Connection* /*connection*/, char* text) {
  return std::strlen(text);
}

Fields FieldsOf(MHD_Connection* connection, MHD_ValueKind kind) {
  Fields fields;
  const auto add = [](void* to, MHD_ValueKind of, const char* name, const char* value) {
    const std::string text = value == nullptr ? "" : value;
    if (of == MHD_HEADER_KIND) {
      static_cast<Fields*>(to)->emplace(absl::AsciiStrToLower(name), text);
    } else {
      static_cast<Fields*>(to)->emplace(name, PercentDecode(text));
    }
    return MHD_YES;
  };
  MHD_get_connection_values(connection, kind, add, &fields);
  return fields;
}

Request RequestOf(MHD_Connection* connection, const char* path, std::string_view method) {
  Request request;
  request.is_head = method == "HEAD";
  for (const absl::string_view part : absl::StrSplit(path, '/', absl::SkipEmpty())) {
    request.path.push_back(PercentDecode(std::string(part)));
  }
  request.query = FieldsOf(connection, MHD_GET_ARGUMENT_KIND);
  request.headers = FieldsOf(connection, MHD_HEADER_KIND);
  request.cookies = FieldsOf(connection, MHD_COOKIE_KIND);
  const int socket =
      MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
  request.is_abandoned = [socket] {
    pollfd watched{.fd = socket, .events = POLLRDHUP, .revents = 0};
    return poll(&watched, 1, 0) > 0;
  };
  return request;
}

MHD_Response* StreamedBody(Stream stream) {
  const auto read = [](void* of, uint64_t /*position*/, char* out, size_t room) -> ssize_t {
    const absl::StatusOr<size_t> bytes =
        static_cast<Stream*>(of)->read({reinterpret_cast<std::byte*>(out), room});
    return bytes.ok() ? static_cast<ssize_t>(*bytes) : MHD_CONTENT_READER_END_WITH_ERROR;
  };
  const int64_t bytes = stream.bytes;
  return MHD_create_response_from_callback(bytes, kSendBytes, read, new Stream(std::move(stream)),
                                           [](void* it) { delete static_cast<Stream*>(it); });
}

MHD_Result Send(MHD_Connection* connection, Response response) {
  const std::unique_ptr<MHD_Response, void (*)(MHD_Response*)> reply(
      response.stream ? StreamedBody(*std::move(response.stream))
                      : MHD_create_response_from_buffer(response.body.size(), response.body.data(),
                                                        MHD_RESPMEM_MUST_COPY),
      MHD_destroy_response);
  if (!reply) return MHD_NO;
  response.headers.insert(response.headers.end(), std::begin(kGuardHeaders),
                          std::end(kGuardHeaders));
  for (const auto& [name, value] : response.headers) {
    if (MHD_add_response_header(reply.get(), name.c_str(), value.c_str()) != MHD_YES) return MHD_NO;
  }
  return MHD_queue_response(connection, response.status, reply.get());
}

// Decided from the headers, so that no body is ever waited for.
std::optional<Response> RefusalOf(MHD_Connection* connection, std::string_view method) {
  if (method != "GET" && method != "HEAD") {
    Response response = ErrorResponse(405, InvalidArgument("this gateway is read-only"));
    response.headers.emplace_back("Allow", "GET, HEAD");
    return response;
  }
  const auto header = [&](const char* name) {
    return MHD_lookup_connection_value(connection, MHD_HEADER_KIND, name);
  };
  const char* length = header("Content-Length");
  if (header("Transfer-Encoding") == nullptr &&
      (length == nullptr || std::strcmp(length, "0") == 0))
    return std::nullopt;
  return ErrorResponse(413, InvalidArgument("a request cannot have a body"));
}

// The library calls this when it has the headers, and again when it has the whole request. An
// answer to the first call ends the connection.
MHD_Result Serve(void* handler, MHD_Connection* connection, const char* path, const char* method,
                 const char* /*version*/, const char* /*body*/, size_t* /*body_bytes*/,
                 void** seen) {
  if (std::exchange(*seen, handler) == nullptr) {
    std::optional<Response> refusal = RefusalOf(connection, method);
    return refusal ? Send(connection, *std::move(refusal)) : MHD_YES;
  }
  // The time that the handler takes is not the caller's silence.
  MHD_set_connection_option(connection, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
  Response response =
      (*static_cast<HttpServer::Handler*>(handler))(RequestOf(connection, path, method));
  MHD_set_connection_option(connection, MHD_CONNECTION_OPTION_TIMEOUT, kIdleSeconds);
  return Send(connection, std::move(response));
}

absl::StatusOr<OwnedFd> Listen(const ListenAddress& address, const std::string& shown) {
  const auto failure = [&](const char* why) {
    return InvalidArgument("cannot listen on {}: {}", Quote(shown), why);
  };
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error =
      getaddrinfo(address.BareHost().c_str(), std::to_string(address.port).c_str(), &hints, &found);
  if (error != 0) return failure(gai_strerror(error));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owned(found, freeaddrinfo);
  OwnedFd listener(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  if (setsockopt(listener.number(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
      bind(listener.number(), found->ai_addr, found->ai_addrlen) != 0 ||
      listen(listener.number(), SOMAXCONN) != 0) {
    return failure(std::strerror(errno));
  }
  return listener;
}

std::string PortOf(const OwnedFd& listener) {
  sockaddr_storage bound{};
  socklen_t size = sizeof(bound);
  std::array<char, NI_MAXSERV> port{};
  CHECK(getsockname(listener.number(), reinterpret_cast<sockaddr*>(&bound), &size) == 0);
  CHECK(getnameinfo(reinterpret_cast<sockaddr*>(&bound), size, nullptr, 0, port.data(), port.size(),
                    NI_NUMERICSERV) == 0);
  return port.data();
}

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const HttpOptions& options,
                                                              Handler handler) {
  ASSIGN_OR_RETURN(const ListenAddress address, ListenAddress::Parse(options.address));
  const bool has_tls = !options.tls_cert_file.empty();
  if (has_tls == options.tls_key_file.empty()) {
    return InvalidArgument("TLS needs both --tls-cert and --tls-key");
  }
  std::unique_ptr<HttpServer> server(new HttpServer(std::move(handler)));
  std::vector<MHD_OptionItem> tls;
  if (has_tls) {
    ASSIGN_OR_RETURN(server->certificate_, ReadPem(options.tls_cert_file));
    ASSIGN_OR_RETURN(server->key_, ReadPem(options.tls_key_file));
    static char priorities[] = "NORMAL:-VERS-ALL:+VERS-TLS1.3:+VERS-TLS1.2";
    tls = {{MHD_OPTION_HTTPS_MEM_CERT, 0, server->certificate_.data()},
           {MHD_OPTION_HTTPS_MEM_KEY, 0, server->key_.data()},
           {MHD_OPTION_HTTPS_PRIORITIES, 0, priorities}};
  }
  tls.push_back({MHD_OPTION_END, 0, nullptr});

  ASSIGN_OR_RETURN(OwnedFd listener, Listen(address, options.address));
  server->url_ =
      fmt::format("{}://{}:{}", has_tls ? "https" : "http", address.host, PortOf(listener));
  const unsigned flags = MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD |
                         MHD_USE_ITC | (has_tls ? MHD_USE_TLS : MHD_NO_FLAG);
  // clang-format off
  server->daemon_ = MHD_start_daemon(
      flags, 0, nullptr, nullptr, Serve, &server->handler_,
      MHD_OPTION_LISTEN_SOCKET, listener.Release(),
      MHD_OPTION_CONNECTION_LIMIT, kMaxConnections,
      MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds,
      MHD_OPTION_CONNECTION_MEMORY_LIMIT, kConnectionBytes,
      MHD_OPTION_UNESCAPE_CALLBACK, LeaveEncoded, nullptr,
      MHD_OPTION_ARRAY, tls.data(),
      MHD_OPTION_END);
  // clang-format on
  if (server->daemon_ != nullptr) return server;
  if (!has_tls) return absl::InternalError("cannot start the HTTP server");
  return InvalidArgument("{} and {} are not a certificate and its key, in PEM",
                         Quote(options.tls_cert_file), Quote(options.tls_key_file));
}

HttpServer::~HttpServer() {
  if (daemon_ != nullptr) MHD_stop_daemon(daemon_);
}

}  // namespace shardkeep::internal::web
