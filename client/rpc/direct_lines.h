// A client's connections of the direct channel, and what it has learnt of where they cannot be
// made.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/mutex.h"
#include "transport/direct_line.h"

namespace shardkeep::internal {

// Thread-safe. A `server` is a data server's address, or empty for the catalog's own.
class DirectLines {
 public:
  struct Lent {
    std::unique_ptr<DirectLine> line;
    // The end of its last call has yet to be read. Nobody waited for it, to save a round trip.
    bool owes_end = false;
  };

  // With TLS, every server's certificate must be for the host in `catalog`.
  DirectLines(std::string catalog, std::optional<TlsFiles> tls, size_t max_idle)
      : catalog_(std::move(catalog)), tls_files_(std::move(tls)), max_idle_(max_idle) {}

  // Nothing if the server cannot be reached this way. It fails only if `tick` does.
  absl::StatusOr<std::optional<Lent>> Take(const std::string& server,
                                           const std::function<absl::Status()>& tick);
  void Return(const std::string& server, Lent lent);
  // For when the address may lead to another process.
  void DropIdle(const std::string& server);

  // A connection could not be made, or broke before it had carried anything. Take gives nothing for
  // a while, and for longer each time, until a connection has proved itself.
  void NoteFailure(const std::string& server);
  void NoteSuccess(const std::string& server);

 private:
  struct Idle {
    Lent lent;
    absl::Time since;
  };

  struct Pause {
    absl::Duration length;
    absl::Time until = absl::InfinitePast();
  };

  std::optional<Lent> TakeIdle(const std::string& server) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::StatusOr<TlsSession> NewSession();

  const std::string catalog_;
  const std::optional<TlsFiles> tls_files_;
  const size_t max_idle_;
  Mutex mu_;
  std::optional<TlsContext> tls_ ABSL_GUARDED_BY(mu_);  // Made at its first use.
  std::map<std::string, std::vector<Idle>> idle_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, Pause> pauses_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep::internal
