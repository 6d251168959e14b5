// Holds the connections that have no call: new ones, until they show whether they speak gRPC or the
// direct channel, and direct ones between their calls.
//
// Nobody here has been authenticated. So a connection costs no thread and a few KiB, and every
// stage has a deadline.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "common/mutex.h"
#include "transport/direct_line.h"

namespace shardkeep::v1 {
class DirectCall;
}  // namespace shardkeep::v1

namespace shardkeep::server {

// Thread-safe.
class Lobby {
 public:
  // Both functions run on the lobby's threads.
  struct Options {
    // If set, no direct connection goes without it.
    std::optional<TlsContext> tls;
    // How long a connection may go without a call.
    absl::Duration unused_limit;
    // Takes over a non-blocking socket from which nothing has been read.
    std::function<void(int socket)> to_grpc;
    // Whoever takes the line must Return it.
    std::function<void(const std::shared_ptr<DirectLine>&, const v1::DirectCall&)> begin_call;
  };

  static absl::StatusOr<std::unique_ptr<Lobby>> Open(Options options, int threads);
  Lobby(Options options, OwnedFd events, OwnedFd stop, int threads);
  ~Lobby();

  // Takes over a new, non-blocking socket.
  void Take(int socket);
  // What was posted on the line is still delivered. Then it waits for another call, or is closed.
  void Return(const std::shared_ptr<DirectLine>& line, bool for_another_call);
  // Drops the connections that are past their deadlines.
  void Tick();
  // Cuts every direct connection, even one that has a call. No call begins once this has returned.
  void Stop();

 private:
  struct Guest;
  // The events to wait for, or none if the guest has left the lobby.
  using Wanted = absl::StatusOr<uint32_t>;

  void Seat(std::unique_ptr<Guest> guest, uint32_t events);
  std::unique_ptr<Guest> Unseat(uint64_t number);
  void Attend();
  Wanted Advance(Guest& guest);
  Wanted ReadPreface(Guest& guest) const;
  Wanted AwaitCall(Guest& guest);

  const Options options_;
  const OwnedFd events_;
  const OwnedFd stop_;
  Mutex mu_;
  bool stopped_ ABSL_GUARDED_BY(mu_) = false;
  uint64_t last_number_ ABSL_GUARDED_BY(mu_) = 0;
  // Less those that a thread is attending to.
  std::map<uint64_t, std::unique_ptr<Guest>> guests_ ABSL_GUARDED_BY(mu_);
  std::set<std::shared_ptr<DirectLine>> in_calls_ ABSL_GUARDED_BY(mu_);
  std::vector<std::jthread> threads_;
};

}  // namespace shardkeep::server
