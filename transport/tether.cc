#include "transport/tether.h"

#include <fcntl.h>
#include <grpc/support/sync.h>
#include <grpcpp/support/channel_arguments.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <functional>

#include "common/owned_fd.h"

namespace shardkeep {
namespace {

// ChannelArguments::SetSocketMutator is public, but gRPC does not install the header that lays out
// its argument, src/core/lib/iomgr/socket_mutator.h. borrowed_memory_test.cc checks this against
// the library.
struct Mutator {
  struct Functions {
    bool (*mutate)(int socket, Mutator*);
    int (*compare)(Mutator*, Mutator*);
    void (*destroy)(Mutator*);
    void* mutate_with_usage;  // Optional.
  };

  const Functions* functions;
  gpr_refcount references;
  // Our own.
  std::shared_ptr<Tether> tether;
};

constexpr Mutator::Functions kFunctions{
    .mutate =
        [](int socket, Mutator* self) {
          self->tether->Note(socket);
          return true;
        },
    .compare = [](Mutator* a, Mutator* b) { return a == b              ? 0
                                                   : std::less()(a, b) ? -1
                                                                       : 1; },
    .destroy = [](Mutator* self) { delete self; }};

}  // namespace

std::shared_ptr<Tether> Tether::Tie(grpc::ChannelArguments& arguments) {
  auto tether = std::make_shared<Tether>();
  auto* mutator = new Mutator{&kFunctions, {}, tether};
  gpr_ref_init(&mutator->references, 1);  // The arguments take this one.
  arguments.SetSocketMutator(reinterpret_cast<grpc_socket_mutator*>(mutator));
  return tether;
}

bool Tether::Socket::Is(int descriptor) const {
  struct stat info{};
  return fstat(descriptor, &info) == 0 && info.st_dev == device && info.st_ino == inode;
}

void Tether::Note(int socket) {
  struct stat info{};
  if (fstat(socket, &info) != 0) return;
  const MutexLock lock(mu_);
  std::erase_if(sockets_, [](const Socket& earlier) { return !earlier.Is(earlier.number); });
  sockets_.push_back({socket, info.st_dev, info.st_ino});
}

void Tether::Cut() {
  const MutexLock lock(mu_);
  for (const Socket& socket : sockets_) {
    // A copy cannot turn into another file between the check and the cut.
    const OwnedFd copy(fcntl(socket.number, F_DUPFD_CLOEXEC, 0));
    if (!socket.Is(copy.number())) continue;
    const linger drop_unsent{.l_onoff = 1, .l_linger = 0};
    setsockopt(copy.number(), SOL_SOCKET, SO_LINGER, &drop_unsent, sizeof drop_unsent);
    shutdown(copy.number(), SHUT_RDWR);
  }
}

}  // namespace shardkeep
