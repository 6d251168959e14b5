#include "server/rpc/acceptor.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <set>
#include <system_error>

#include "common/clock.h"
#include "common/descriptors.h"
#include "common/status.h"
#include "common/text.h"
#include "server/base/logging.h"

namespace shardkeep::server {
namespace {

constexpr std::string_view kUnix = "unix:";
// How long a peer may leave our bytes unacknowledged.
constexpr int kUserTimeoutMs = 60'000;
constexpr absl::Duration kPauseAfterFailure = absl::Milliseconds(20);
constexpr absl::Duration kBetweenWarnings = absl::Minutes(1);

void SetOption(const OwnedFd& socket, int level, int name, int value) {
  setsockopt(socket.number(), level, name, &value, sizeof value);
}

// ALREADY_EXISTS if another socket has the address.
absl::StatusOr<OwnedFd> ListenAt(const sockaddr* address, socklen_t length) {
  OwnedFd listener(socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (listener.is_open()) {
    // Connections inherit these, and a family that lacks one ignores it. SO_REUSEPORT stays off:
    // two servers on one port would each get some of a job's ranks.
    SetOption(listener, SOL_SOCKET, SO_REUSEADDR, 1);
    SetOption(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    SetOption(listener, IPPROTO_TCP, TCP_NODELAY, 1);
    SetOption(listener, IPPROTO_TCP, TCP_USER_TIMEOUT, kUserTimeoutMs);
    // The kernel cuts the backlog down to its own limit.
    if (bind(listener.number(), address, length) == 0 &&
        listen(listener.number(), INT32_MAX) == 0) {
      return listener;
    }
  }
  if (errno == EADDRINUSE) return absl::AlreadyExistsError("it is in use");
  if (errno == EADDRNOTAVAIL) return absl::NotFoundError("it is not this host's");
  return absl::UnavailableError(std::generic_category().message(errno));
}

// Both unix:PATH and unix:///PATH.
std::string SocketPath(const std::string& address) {
  return address.substr(kUnix.size() + (address.starts_with("unix:///") ? 2 : 0));
}

void RemoveSocket(const std::string& path) {
  if (struct stat info{}; stat(path.c_str(), &info) == 0 && S_ISSOCK(info.st_mode)) {
    unlink(path.c_str());
  }
}

absl::StatusOr<std::unique_ptr<Acceptor>> BindUnix(const std::string& address) {
  const std::string path = SocketPath(address);
  sockaddr_un name{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof name.sun_path) {
    return InvalidArgument("a socket's path has from 1 to {} bytes", sizeof name.sun_path - 1);
  }
  path.copy(name.sun_path, path.size());
  RemoveSocket(path);
  ASSIGN_OR_RETURN(OwnedFd listener, ListenAt(reinterpret_cast<sockaddr*>(&name), sizeof name));
  std::vector<OwnedFd> sockets;
  sockets.push_back(std::move(listener));
  return std::make_unique<Acceptor>(address, std::move(sockets));
}

// The port lies at the same place in both families' addresses.
in_port_t& PortOf(sockaddr* address) { return reinterpret_cast<sockaddr_in*>(address)->sin_port; }

// On each of the host's addresses that this machine has, all with one port.
absl::StatusOr<std::vector<OwnedFd>> ListenOnHost(const std::string& host, std::string& port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), port.c_str(), &hints, &first); error != 0) {
    return absl::NotFoundError(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> found(first, freeaddrinfo);
  std::vector<OwnedFd> sockets;
  std::set<std::string> tried;
  absl::Status failure;
  in_port_t picked = PortOf(first->ai_addr);
  for (addrinfo* it = first; it != nullptr; it = it->ai_next) {
    if (!tried.emplace(reinterpret_cast<char*>(it->ai_addr), it->ai_addrlen).second) continue;
    PortOf(it->ai_addr) = picked;
    absl::StatusOr<OwnedFd> listener = ListenAt(it->ai_addr, it->ai_addrlen);
    if (absl::IsAlreadyExists(listener.status())) return listener.status();
    failure.Update(listener.status());
    if (!listener.ok()) continue;
    getsockname(listener->number(), it->ai_addr, &it->ai_addrlen);
    picked = PortOf(it->ai_addr);
    sockets.push_back(*std::move(listener));
  }
  if (sockets.empty()) return failure;
  port = std::to_string(ntohs(picked));
  return sockets;
}

absl::StatusOr<std::unique_ptr<Acceptor>> BindTcp(const std::string& address) {
  const std::string given = address.substr(0, address.rfind(':'));
  std::string port = address.substr(given.size() + 1);
  const std::string host = given.starts_with('[') ? given.substr(1, given.size() - 2) : given;
  // Either wildcard means both families, as it does to gRPC.
  const bool is_wildcard = host == "0.0.0.0" || host == "::";
  absl::StatusOr<std::vector<OwnedFd>> sockets = ListenOnHost(is_wildcard ? "::" : host, port);
  if (is_wildcard && !sockets.ok()) sockets = ListenOnHost("0.0.0.0", port);
  RETURN_IF_ERROR(sockets.status());
  return std::make_unique<Acceptor>(given + ":" + port, *std::move(sockets));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Acceptor>> Acceptor::Bind(const std::string& address) {
  auto bound = address.starts_with(kUnix) ? BindUnix(address) : BindTcp(address);
  if (bound.ok()) return bound;
  return Error(absl::StatusCode::kUnavailable, "cannot listen on {}: {}", Quote(address),
               Message(bound.status()));
}

void Acceptor::Stop() {
  if (!stop_.Sleep(absl::ZeroDuration())) return;
  stop_.Stop();
  for (const OwnedFd& socket : sockets_) shutdown(socket.number(), SHUT_RDWR);  // Ends the poll.
  if (thread_.joinable()) thread_.join();
  if (address_.starts_with(kUnix)) RemoveSocket(SocketPath(address_));
}

void Acceptor::Start(HandOver hand_over) {
  thread_ = std::jthread([this, hand_over = std::move(hand_over)] {
    std::vector<pollfd> waiting;
    waiting.reserve(sockets_.size());
    for (const OwnedFd& socket : sockets_) waiting.push_back({socket.number(), POLLIN});
    while (stop_.Sleep(absl::ZeroDuration())) {
      // It refuses to watch more descriptors than the limit.
      if (poll(waiting.data(), waiting.size(), -1) < 0) stop_.Sleep(kPauseAfterFailure);
      for (const OwnedFd& socket : sockets_) Accept(socket, hand_over);
    }
  });
}

void Acceptor::Accept(const OwnedFd& socket, const HandOver& hand_over) {
  const int connection = accept4(socket.number(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (connection < 0) {
    if (errno == EAGAIN || errno == ECONNABORTED) return;
    if (errno == EMFILE || errno == ENFILE) WarnOfLimit();
    stop_.Sleep(kPauseAfterFailure);  // The connection stays in the queue.
  } else if (connection < DescriptorLimit() / 4 * 3) {
    hand_over(connection);
  } else {
    close(connection);
    ++refused_;
    WarnOfLimit();
  }
}

void Acceptor::WarnOfLimit() {
  const absl::Time now = Clock::Real().Steady();
  if (now - warned_at_ < kBetweenWarnings) return;
  warned_at_ = now;
  Log(Level::kWarning, "refusing connections; raise the limit on open files",
      {{"limit", DescriptorLimit()}});
}

}  // namespace shardkeep::server
