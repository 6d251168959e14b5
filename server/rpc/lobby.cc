#include "server/rpc/lobby.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>

#include "common/clock.h"
#include "common/limits.h"
#include "common/status.h"
#include "server/storage/descriptor.h"
#include "shardkeep/v1/data.pb.h"

namespace shardkeep::server {
namespace {

// From a direct connection's first byte to its first call, and from its last call to its close.
constexpr absl::Duration kOpeningLimit = absl::Seconds(3);
// Ample for the longest token and party.
constexpr size_t kMaxCallBytes = 8 * kKiB;
constexpr uint64_t kStopNumber = 0;

absl::Time After(absl::Duration time) { return Clock::Real().Steady() + time; }

absl::Status Unwelcome() { return absl::UnavailableError("the connection is of no more use"); }

// Closing a socket that has unread bytes resets it, and the peer may then never see the status that
// it was sent. So the peer closes first.
absl::StatusOr<uint32_t> SeeOut(Socket& socket) {
  ASSIGN_OR_RETURN(const bool flushed, socket.Flush());
  if (flushed) shutdown(socket.descriptor(), SHUT_WR);
  const std::shared_ptr<std::byte[]> ignored = TakeFrameBuffer();
  const ssize_t got = recv(socket.descriptor(), ignored.get(), kMaxFrameBytes, MSG_TRUNC);
  if (got == 0 || (got < 0 && errno != EAGAIN)) return Unwelcome();
  return flushed ? EPOLLIN : EPOLLIN | EPOLLOUT;
}

}  // namespace

struct Lobby::Guest {
  enum class Stage { kPreface, kHandshake, kAwaitingCall, kLeaving };

  int descriptor() const { return line ? line->socket().descriptor() : bare.number(); }

  Stage stage;
  absl::Time deadline;
  OwnedFd bare{-1};  // Until there is a line.
  size_t preface_bytes = 0;
  std::shared_ptr<DirectLine> line = {};
  // A handler may finish before it has read the end of its requests.
  bool may_owe_end = false;
};

absl::StatusOr<std::unique_ptr<Lobby>> Lobby::Open(Options options, int threads) {
  OwnedFd events(epoll_create1(EPOLL_CLOEXEC));
  OwnedFd stop(eventfd(0, EFD_CLOEXEC));
  epoll_event event{EPOLLIN, {.u64 = kStopNumber}};
  RETURN_IF_ERROR(Checked(epoll_ctl(events.number(), EPOLL_CTL_ADD, stop.number(), &event), "watch",
                          "sockets"));
  return std::make_unique<Lobby>(std::move(options), std::move(events), std::move(stop), threads);
}

Lobby::Lobby(Options options, OwnedFd events, OwnedFd stop, int threads)
    : options_(std::move(options)), events_(std::move(events)), stop_(std::move(stop)) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Attend(); });
}

Lobby::~Lobby() { Stop(); }

void Lobby::Stop() {
  eventfd_write(stop_.number(), 1);
  threads_.clear();
  const MutexLock lock(mu_);
  stopped_ = true;
  guests_.clear();
  for (const std::shared_ptr<DirectLine>& line : in_calls_) line->socket().Cut();
}

void Lobby::Take(int socket) {
  Seat(std::make_unique<Guest>(
           Guest{Guest::Stage::kPreface, After(options_.unused_limit / 2), OwnedFd(socket)}),
       EPOLLIN);
}

void Lobby::Return(const std::shared_ptr<DirectLine>& line, bool for_another_call) {
  {
    const MutexLock lock(mu_);
    in_calls_.erase(line);
  }
  // Its next call may have been read already, and then only the room to write would wake us.
  Seat(std::make_unique<Guest>(
           Guest{.stage = for_another_call ? Guest::Stage::kAwaitingCall : Guest::Stage::kLeaving,
                 .deadline = After(for_another_call ? options_.unused_limit : kOpeningLimit),
                 .line = line,
                 .may_owe_end = true}),
       EPOLLIN | EPOLLOUT);
}

void Lobby::Seat(std::unique_ptr<Guest> guest, uint32_t events) {
  const MutexLock lock(mu_);
  if (stopped_ || guest->deadline < Clock::Real().Steady()) return;
  epoll_event event{events | EPOLLONESHOT, {.u64 = ++last_number_}};
  if (epoll_ctl(events_.number(), EPOLL_CTL_ADD, guest->descriptor(), &event) != 0) return;
  guests_[last_number_] = std::move(guest);
}

// Null if it has been dropped.
std::unique_ptr<Lobby::Guest> Lobby::Unseat(uint64_t number) {
  const MutexLock lock(mu_);
  auto found = guests_.extract(number);
  if (found.empty()) return nullptr;
  epoll_ctl(events_.number(), EPOLL_CTL_DEL, found.mapped()->descriptor(), nullptr);
  return std::move(found.mapped());
}

void Lobby::Tick() {
  const absl::Time now = Clock::Real().Steady();
  const MutexLock lock(mu_);
  std::erase_if(guests_, [&](const auto& it) { return it.second->deadline < now; });
}

void Lobby::Attend() {
  for (epoll_event event{};;) {
    if (epoll_wait(events_.number(), &event, 1, -1) != 1) continue;
    if (event.data.u64 == kStopNumber) return;
    std::unique_ptr<Guest> guest = Unseat(event.data.u64);
    const uint32_t events = guest ? Advance(*guest).value_or(0) : 0;
    if (events != 0) Seat(std::move(guest), events);
  }
}

Lobby::Wanted Lobby::Advance(Guest& guest) {
  if (guest.stage == Guest::Stage::kPreface) {
    Wanted wanted = ReadPreface(guest);
    if (!guest.line) return wanted;
  }
  Socket& socket = guest.line->socket();
  if (guest.stage == Guest::Stage::kLeaving) return SeeOut(socket);
  if (guest.stage == Guest::Stage::kHandshake) {
    ASSIGN_OR_RETURN(const bool shaken, socket.Handshake());
    if (shaken) {
      RETURN_IF_ERROR(guest.line->Post(FrameKind::kWelcome));
      guest.stage = Guest::Stage::kAwaitingCall;
    }
  }
  ASSIGN_OR_RETURN(const bool flushed, socket.Flush());
  if (!flushed) return EPOLLOUT;
  socket.Rest();
  return guest.stage == Guest::Stage::kAwaitingCall ? AwaitCall(guest) : EPOLLIN;
}

// It reads no further than the preface, since what follows may be for TLS.
Lobby::Wanted Lobby::ReadPreface(Guest& guest) const {
  std::array<char, kDirectPreface.size()> bytes{};
  const std::string_view missing = kDirectPreface.substr(guest.preface_bytes);
  const ssize_t got = recv(guest.bare.number(), bytes.data(), missing.size(), MSG_PEEK);
  if (got < 0 && errno == EAGAIN) return EPOLLIN;
  if (got <= 0) return Unwelcome();
  if (guest.preface_bytes == 0) {
    if (bytes[0] != kDirectPreface[0]) {
      options_.to_grpc(guest.bare.Release());
      return 0;
    }
    guest.deadline = After(kOpeningLimit);
  }
  if (recv(guest.bare.number(), bytes.data(), got, 0) != got ||
      !missing.starts_with(std::string_view(bytes.data(), got))) {
    return Unwelcome();
  }
  guest.preface_bytes += got;
  if (guest.preface_bytes < kDirectPreface.size()) return EPOLLIN;
  guest.line = std::make_shared<DirectLine>(
      std::move(guest.bare), options_.tls ? options_.tls->Accept() : TlsSession(nullptr, nullptr));
  guest.stage = Guest::Stage::kHandshake;
  return 0;
}

Lobby::Wanted Lobby::AwaitCall(Guest& guest) {
  ASSIGN_OR_RETURN(const std::optional<DirectFrame> frame, guest.line->TryReceive(kMaxCallBytes));
  if (!frame) return EPOLLIN;
  if (frame->kind == FrameKind::kEnd && std::exchange(guest.may_owe_end, false)) {
    return EPOLLIN | EPOLLOUT;
  }
  v1::DirectCall call;
  if (frame->kind != FrameKind::kCall || !call.ParseFromString(frame->head)) return Unwelcome();
  {
    const MutexLock lock(mu_);
    in_calls_.insert(guest.line);
  }
  options_.begin_call(guest.line, call);
  return 0;
}

}  // namespace shardkeep::server
