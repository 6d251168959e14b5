// Turns SIGINT and SIGTERM into a request to stop, and sees to it that the process does.
//
// A store loses nothing to SIGKILL. So when stopping in good order takes too long, as it does while
// a bucket or a disk hangs, the process simply exits.
#pragma once

#include <csignal>
#include <thread>

#include "server/base/threads.h"

namespace shardkeep::server {

// Make one, before any other thread starts.
class Shutdown {
 public:
  // The process exits a moment after `grace` has passed, unless this has been destroyed by then.
  explicit Shutdown(absl::Duration grace);
  ~Shutdown();

  // Returns false, at once, if the process has been asked to stop.
  bool Sleep(absl::Duration duration) { return asked_.Sleep(duration); }
  // As if a signal had come.
  static void Begin();

 private:
  StopSignal asked_;
  StopSignal finished_;
  std::jthread thread_;
};

}  // namespace shardkeep::server
