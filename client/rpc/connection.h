// What the calls of one client share: channels to the servers, and what is known of them.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "client/rpc/direct_lines.h"
#include "client/rpc/kept_copies.h"
#include "common/mutex.h"
#include "shardkeep/client.h"
#include "transport/channel.h"

namespace shardkeep::internal {

// Control calls share one connection. A data stream has one to itself while it lasts.
enum class Purpose { kControl, kData };

// Thread-safe.
class Connection {
 public:
  // Starts the server again if it has gone. A failure ends the call that missed it.
  using Reviver = std::function<absl::Status(const CallOptions&)>;

  static absl::StatusOr<std::shared_ptr<Connection>> Create(const ClientOptions& options,
                                                            Reviver reviver = {});
  Connection(ClientOptions options, std::shared_ptr<grpc::ChannelCredentials> credentials,
             Reviver reviver);

  // Does nothing for a server that somebody else runs.
  absl::Status Revive(const CallOptions& call) const {
    return reviver_ ? reviver_(call) : absl::OkStatus();
  }

  const ClientOptions& options() const { return options_; }

  // `server` is a data server's address, or empty for the one in the options.
  Line Take(Purpose purpose, const std::string& server);
  // A broken channel is dropped, so that the next call dials at once and not after gRPC's backoff.
  void Return(Purpose purpose, const std::string& server, Line line, bool broken);

  DirectLines& direct_lines() { return direct_lines_; }
  KeptCopies& kept_copies() { return kept_copies_; }

  // A connection to that server is given up after about this long without a sign of life.
  static absl::Duration LongestSilence(const std::string& server);
  // For when a stream of pieces has broken. Usable then passes over the server for a while.
  void NoteBroken(const std::string& server);
  // Of the data servers that a plan names, those that have not failed us lately, or else the one
  // that did so longest ago. Never empty.
  std::vector<std::string> Usable(const std::vector<std::string>& servers);

  // Whether a server has ever answered.
  bool reached() const { return reached_; }
  void SetReached() { reached_ = true; }

  // What the server listed when it was last pinged.
  void NoteFeatures(std::set<std::string, std::less<>> features);
  bool IsKnownToHave(std::string_view feature);

  // Until an attempt to pass a descriptor fails, and again once the server may be another.
  bool may_share_host() const { return may_share_host_; }
  void SetRemote() { may_share_host_ = false; }

 private:
  struct Idle {
    Line line;
    std::chrono::steady_clock::time_point since;
  };

  Line Dial(const std::string& server) const;

  const ClientOptions options_;
  const std::shared_ptr<grpc::ChannelCredentials> credentials_;
  const Reviver reviver_;
  DirectLines direct_lines_;
  KeptCopies kept_copies_;
  std::atomic<bool> reached_ = false;
  std::atomic<bool> may_share_host_ = true;
  Mutex mu_;
  Line control_ ABSL_GUARDED_BY(mu_);
  std::set<std::string, std::less<>> features_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, std::vector<Idle>> idle_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, std::chrono::steady_clock::time_point> failed_at_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep::internal
