// Keeps a second host out of a directory where flock does not reach from one host to another, as
// under NFS's nolock and Lustre's localflock.
//
// The claim is a file that is created only if absent, and whose time its holder keeps changing. One
// that has stopped changing is a dead server's, and is replaced. A holder that was only frozen then
// finds that the name leads to another file.
#pragma once

#include <string>
#include <utility>

#include "absl/time/time.h"
#include "server/storage/descriptor.h"

namespace shardkeep::server {

// Thread-safe.
class HostClaim {
 public:
  static constexpr absl::Duration kRenewEvery = absl::Seconds(1);

  // The caller has locked `directory` against this host's other servers. Takes a few seconds after
  // another host's server has died, and is FAILED_PRECONDITION if it lives.
  static absl::StatusOr<HostClaim> Make(const Descriptor& directory);

  const Descriptor& file() const { return file_; }
  void Renew() const;
  // Spares the next host its wait.
  void Withdraw() const;

 private:
  explicit HostClaim(Descriptor file) : file_(std::move(file)) {}

  Descriptor file_;
};

}  // namespace shardkeep::server
