#include "server/shutdown.h"

#include <unistd.h>

#include <cstdlib>

#include "server/base/logging.h"

namespace shardkeep::server {
namespace {

// For ending the calls and closing the catalog.
constexpr absl::Duration kTidyingUp = absl::Seconds(1);

}  // namespace

Shutdown::Shutdown(absl::Duration grace) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  thread_ = std::jthread([this, signals, grace] {
    int number = 0;
    sigwait(&signals, &number);
    asked_.Stop();
    if (!finished_.Sleep(grace + kTidyingUp)) return;
    Log(Level::kWarning, "stopped with work unfinished");
    std::_Exit(EXIT_SUCCESS);
  });
}

Shutdown::~Shutdown() {
  finished_.Stop();
  Begin();
}

void Shutdown::Begin() { kill(getpid(), SIGTERM); }

}  // namespace shardkeep::server
