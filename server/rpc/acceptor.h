// Listens on an address and accepts its connections, while leaving descriptors for the store.
//
// gRPC's own loop takes connections until the descriptors are gone, and after that never accepts
// again. This one closes a connection at once if it would use the last quarter of them, and clients
// retry. The kernel always hands out the lowest free number, so that needs no counting.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "common/owned_fd.h"
#include "server/base/metrics.h"
#include "server/base/threads.h"

namespace shardkeep::server {

class Acceptor {
 public:
  // Takes over a non-blocking socket. It runs on the acceptor's thread.
  using HandOver = std::function<void(int socket)>;

  // `address` is HOST:PORT or unix:PATH. Connections queue until Start.
  static absl::StatusOr<std::unique_ptr<Acceptor>> Bind(const std::string& address);
  Acceptor(std::string address, std::vector<OwnedFd> sockets)
      : address_(std::move(address)), sockets_(std::move(sockets)) {}
  ~Acceptor() { Stop(); }

  void Start(HandOver hand_over);
  // Nothing is handed over once this has returned. The connections stay open.
  void Stop();

  // With the port that was picked.
  const std::string& address() const { return address_; }
  const Counter& refused() const { return refused_; }

 private:
  void Accept(const OwnedFd& socket, const HandOver& hand_over);
  void WarnOfLimit();

  const std::string address_;
  const std::vector<OwnedFd> sockets_;
  Counter refused_{};
  absl::Time warned_at_ = absl::InfinitePast();
  StopSignal stop_;
  std::jthread thread_;
};

}  // namespace shardkeep::server
