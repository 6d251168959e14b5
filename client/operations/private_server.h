// A server for one directory, shared by the processes of this host that use it.
//
// Each user holds a shared lock on private/users.lock. The server exits once it can lock that file
// exclusively, so it goes when the last user does, however that one ends. It listens on a socket in
// private/, which only the directory's owner can enter.
#pragma once

#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "client/formats/paths.h"
#include "common/owned_fd.h"
#include "shardkeep/client.h"

namespace shardkeep {

// This process's hold on such a server.
class PrivateServer {
 public:
  // Makes the directory, and starts `program` on it, if need be. A program's bare name is looked
  // for on PATH.
  static absl::StatusOr<PrivateServer> Join(const Path& directory, const Path& program,
                                            const CallOptions& call);

  // Good for this process and its children, while this object lives.
  std::string address() const;

 private:
  PrivateServer(OwnedFd folder, OwnedFd users)
      : folder_(std::move(folder)), users_(std::move(users)) {}

  OwnedFd folder_;
  OwnedFd users_;
};

}  // namespace shardkeep
