// A server for one directory, shared by the processes of this host that use it.
//
// Each user holds a shared lock on private/users.lock. The server exits once it can lock that file
// exclusively, so it goes when the last user does, however that one ends. It listens on a socket in
// private/, which only the directory's owner can enter.
//
// It may also go sooner, since schedulers signal every process of a job. The first user who misses
// it then starts another.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "client/formats/paths.h"
#include "common/owned_fd.h"
#include "shardkeep/client.h"

namespace shardkeep::internal {

// This process's hold on such a server. Thread-safe.
class PrivateServer : public std::enable_shared_from_this<PrivateServer> {
 public:
  // Makes the directory, and starts `program` on it, if need be. A program's bare name is looked
  // for on PATH.
  static absl::StatusOr<std::shared_ptr<PrivateServer>> Join(const Path& directory,
                                                             const Path& program,
                                                             const CallOptions& call);
  PrivateServer(Path path, Path program, OwnedFd folder, OwnedFd users)
      : path_(std::move(path)),
        program_(std::move(program)),
        folder_(std::move(folder)),
        users_(std::move(users)) {}

  // Good for this process and its children, while this object lives.
  std::string address() const;
  // A client whose calls start the server again if it has gone, while this object lives.
  absl::StatusOr<Client> Connect() const;
  // FAILED_PRECONDITION once the directory has been removed, renamed or emptied.
  absl::Status CheckInPlace() const;

 private:
  // `interrupted` tells the new server that calls to the last one may be carried on.
  absl::Status StartUnlessListening(bool interrupted, const CallOptions& call) const;

  const Path path_;  // Of private/.
  const Path program_;
  const OwnedFd folder_;
  const OwnedFd users_;
};

}  // namespace shardkeep::internal
