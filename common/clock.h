// Time, replaceable by tests.
#pragma once

#include <chrono>

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace shardkeep {

class Clock {
 public:
  virtual ~Clock() = default;

  // For what is recorded and shown.
  virtual absl::Time Wall() const { return absl::Now(); }

  // For deadlines and leases: it never jumps, and its origin means nothing.
  virtual absl::Time Steady() const {
    return absl::UnixEpoch() +
           absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
  }

  virtual void Sleep(absl::Duration duration) const { absl::SleepFor(duration); }

  static const Clock& Real() {
    static const Clock clock;
    return clock;
  }
};

}  // namespace shardkeep
