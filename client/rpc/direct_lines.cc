#include "client/rpc/direct_lines.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <future>
#include <thread>

#include "client/rpc/call_monitor.h"
#include "common/status.h"

namespace shardkeep::internal {
namespace {

constexpr absl::Duration kDialLimit = absl::Milliseconds(800);
constexpr absl::Duration kFirstDirectPause = absl::Seconds(5);
constexpr absl::Duration kLongestDirectPause = absl::Minutes(5);
// The server closes a connection that goes unused for longer.
constexpr absl::Duration kLineReuseLimit = absl::Seconds(20);

using Addresses = std::shared_ptr<addrinfo>;

std::string HostOf(const std::string& address) {
  const std::string host = address.substr(0, address.rfind(':'));
  return host.starts_with('[') ? host.substr(1, host.size() - 2) : host;
}

// One attempt to connect, as far as the server's welcome.
class Dialling {
 public:
  explicit Dialling(const Tick& tick) : tick_(tick) {}

  absl::StatusOr<std::unique_ptr<DirectLine>> Run(const std::string& address, TlsSession tls) {
    ASSIGN_OR_RETURN(const Addresses addresses, Resolve(address));
    ASSIGN_OR_RETURN(OwnedFd connection, Connect(addresses.get()));
    if (send(connection.number(), kDirectPreface.data(), kDirectPreface.size(), MSG_NOSIGNAL) !=
        std::ssize(kDirectPreface)) {
      return Unreachable();
    }
    auto line = std::make_unique<DirectLine>(std::move(connection), std::move(tls));
    for (;;) {
      ASSIGN_OR_RETURN(const bool shaken, line->socket().Handshake());
      ASSIGN_OR_RETURN(const bool flushed, line->socket().Flush());
      if (shaken) {
        ASSIGN_OR_RETURN(const std::optional<DirectFrame> frame, line->TryReceive(0));
        if (frame && frame->kind != FrameKind::kWelcome) return Unreachable();
        if (frame) return line;
      }
      RETURN_IF_ERROR(
          Await(line->socket().descriptor(), flushed ? POLLIN : POLLIN | POLLOUT, deadline_));
    }
  }

 private:
  static absl::Status Unreachable() { return absl::UnavailableError("no direct channel"); }

  absl::Status CheckTime(absl::Time deadline) const {
    return Clock::Real().Steady() < deadline ? tick_() : Unreachable();
  }

  absl::Status Await(int socket, int16_t events, absl::Time deadline) const {
    for (pollfd waiting{socket, events};;) {
      RETURN_IF_ERROR(CheckTime(deadline));
      if (poll(&waiting, 1, static_cast<int>(absl::ToInt64Milliseconds(kTick))) > 0) {
        return absl::OkStatus();
      }
    }
  }

  // getaddrinfo cannot be interrupted, so it has a thread that we can walk away from.
  absl::StatusOr<Addresses> Resolve(const std::string& address) const {
    std::packaged_task<Addresses()> lookup([address] {
      const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
      const std::string port = address.substr(address.rfind(':') + 1);
      addrinfo* first = nullptr;
      const bool found = getaddrinfo(HostOf(address).c_str(), port.c_str(), &hints, &first) == 0;
      return found ? Addresses(first, freeaddrinfo) : nullptr;
    });
    std::future<Addresses> answer = lookup.get_future();
    std::thread(std::move(lookup)).detach();
    while (answer.wait_for(absl::ToChronoMilliseconds(kTick)) != std::future_status::ready) {
      RETURN_IF_ERROR(CheckTime(deadline_));
    }
    return answer.get();
  }

  absl::StatusOr<OwnedFd> Connect(const addrinfo* to) const {
    for (; to != nullptr; to = to->ai_next) {
      OwnedFd connection(socket(to->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
      const int on = 1;
      setsockopt(connection.number(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
      if (connect(connection.number(), to->ai_addr, to->ai_addrlen) != 0 && errno != EINPROGRESS) {
        continue;
      }
      // An address that swallows packets leaves time for the next.
      const absl::Duration spared = (deadline_ - Clock::Real().Steady()) / 2;
      const absl::Time deadline = to->ai_next != nullptr ? deadline_ - spared : deadline_;
      int error = 0;
      socklen_t length = sizeof error;
      if (Await(connection.number(), POLLOUT, deadline).ok() &&
          getsockopt(connection.number(), SOL_SOCKET, SO_ERROR, &error, &length) == 0 &&
          error == 0) {
        return connection;
      }
    }
    return Unreachable();
  }

  const Tick& tick_;
  const absl::Time deadline_ = Clock::Real().Steady() + kDialLimit;
};

bool IsClosed(DirectLine& line) {
  pollfd state{line.socket().descriptor(), POLLRDHUP};
  return poll(&state, 1, 0) != 0;
}

}  // namespace

std::optional<DirectLines::Lent> DirectLines::TakeIdle(const std::string& server) {
  const absl::Time now = Clock::Real().Steady();
  std::erase_if(pauses_,
                [&](const auto& it) { return now - it.second.until > kLongestDirectPause; });
  for (auto& [address, lines] : idle_) {
    std::erase_if(lines, [&](const Idle& it) { return now - it.since > kLineReuseLimit; });
  }
  std::erase_if(idle_, [](const auto& it) { return it.second.empty(); });
  for (std::vector<Idle>& lines = idle_[server]; !lines.empty();) {
    Lent lent = std::move(lines.back().lent);
    lines.pop_back();
    if (!IsClosed(*lent.line)) return lent;
  }
  return std::nullopt;
}

absl::StatusOr<TlsSession> DirectLines::NewSession() {
  if (!tls_files_) return TlsSession(nullptr, nullptr);
  const MutexLock lock(mu_);
  if (!tls_) {
    ASSIGN_OR_RETURN(tls_, TlsContext::ForClient(*tls_files_));
  }
  return tls_->Connect(HostOf(catalog_));
}

absl::StatusOr<std::optional<DirectLines::Lent>> DirectLines::Take(const std::string& server,
                                                                   const Tick& tick) {
  const std::string& address = server.empty() ? catalog_ : server;
  if (address.starts_with("unix:")) return std::nullopt;
  {
    const MutexLock lock(mu_);
    const auto pause = pauses_.find(server);
    if (pause != pauses_.end() && Clock::Real().Steady() < pause->second.until) return std::nullopt;
    if (std::optional<Lent> idle = TakeIdle(server)) return idle;
  }
  absl::StatusOr<TlsSession> tls = NewSession();
  absl::StatusOr<std::unique_ptr<DirectLine>> line =
      tls.ok() ? Dialling(tick).Run(address, *std::move(tls)) : tls.status();
  if (line.ok()) return Lent{*std::move(line)};
  RETURN_IF_ERROR(tick());
  // If the server is down, or refuses our certificate, gRPC will find that out and say it better.
  NoteFailure(server);
  return std::nullopt;
}

void DirectLines::Return(const std::string& server, Lent lent) {
  lent.line->socket().Rest();
  const MutexLock lock(mu_);
  std::vector<Idle>& lines = idle_[server];
  if (lines.size() < max_idle_) lines.push_back({std::move(lent), Clock::Real().Steady()});
}

void DirectLines::DropIdle(const std::string& server) {
  const MutexLock lock(mu_);
  idle_.erase(server);
}

void DirectLines::NoteFailure(const std::string& server) {
  const absl::Time now = Clock::Real().Steady();
  const MutexLock lock(mu_);
  Pause& pause = pauses_[server];
  if (now < pause.until) return;  // One call's streams fail together.
  pause.length = std::clamp(4 * pause.length, kFirstDirectPause, kLongestDirectPause);
  pause.until = now + pause.length;
}

void DirectLines::NoteSuccess(const std::string& server) {
  const MutexLock lock(mu_);
  pauses_.erase(server);
}

}  // namespace shardkeep::internal
