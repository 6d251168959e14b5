// The real server on loopback, inside the test's process so that its disk and clock can be played
// with.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "server/server.h"
#include "shardkeep/admin.h"
#include "tests/support/simulated_disk.h"
#include "tests/support/states.h"

namespace shardkeep::server {

class SkippingClock final : public Clock {
 public:
  absl::Time Wall() const override { return Clock::Wall() + absl::Seconds(skipped_.load()); }
  absl::Time Steady() const override { return Clock::Steady() + absl::Seconds(skipped_.load()); }
  void Skip(absl::Duration time) { skipped_ += absl::ToInt64Seconds(time); }

 private:
  std::atomic<int64_t> skipped_ = 0;
};

// Failing to start throws.
class TestServer {
 public:
  // On a real temporary directory.
  explicit TestServer(ServerOptions options = {});
  // The disk outlives it.
  explicit TestServer(SimulatedDisk& disk, ServerOptions options = {});
  ~TestServer();

  // On the same port.
  void Restart();

  const std::string& address() const { return options_.listen.address; }
  const std::string& directory() const { return options_.store.directory; }
  Store& store() const { return server_->store(); }
  SkippingClock& clock() { return clock_; }
  const Client& client() const { return *client_; }
  Admin admin() const { return Admin(*client_); }

  absl::StatusOr<SaveResult> Save(const std::string& name, const State& state,
                                  const SaveOptions& options = {}) const {
    return client_->Save(name, Whole(state), options);
  }
  absl::StatusOr<State> Read(const std::string& name) const { return ReadState(*client_, name); }
  // Lets every lingering lease run out first.
  CollectResult CollectAll();
  // The size of the files in packs/.
  int64_t PackBytes() const;

 private:
  void Start();

  ServerOptions options_;
  SkippingClock clock_;
  std::shared_ptr<void> env_;
  std::unique_ptr<Server> server_;
  std::optional<Client> client_;
};

// A store with no server around it.
struct OpenedDisk {
  static absl::StatusOr<OpenedDisk> Open(SimulatedDisk& disk, StoreOptions options = {});

  std::shared_ptr<void> env;
  std::shared_ptr<Store> store;
};

}  // namespace shardkeep::server
