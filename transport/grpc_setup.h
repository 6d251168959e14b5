// What both ends do before their first use of gRPC.
#pragma once

#include "absl/synchronization/mutex.h"

namespace shardkeep {

// Debian builds Abseil with its deadlock detector on, which takes one global lock around each of
// gRPC's own, and aborts the process on a false alarm.
inline void SetUpGrpc() { absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore); }

}  // namespace shardkeep
