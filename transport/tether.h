// A way to break a channel's connection at once.
//
// gRPC cannot take back bytes that it has begun to write. Cancelling the call or dropping the
// channel waits until the peer has taken them, and all that time gRPC may read the sender's memory.
// Shutting the socket down makes the write fail. gRPC shows its sockets only to a socket mutator.
#pragma once

#include <sys/types.h>

#include <memory>
#include <vector>

#include "common/mutex.h"

namespace grpc {
class ChannelArguments;
}

namespace shardkeep {

// Thread-safe.
class Tether {
 public:
  // Ties a new one to the channel that will be made with `arguments`.
  static std::shared_ptr<Tether> Tie(grpc::ChannelArguments& arguments);

  // For each socket that the channel makes.
  void Note(int socket);
  // The channel's calls fail with UNAVAILABLE.
  void Cut();

 private:
  // gRPC closes its sockets without telling us, and their numbers are then given to other files.
  struct Socket {
    int number;
    dev_t device;
    ino_t inode;

    bool Is(int descriptor) const;
  };

  Mutex mu_;
  std::vector<Socket> sockets_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep
