// How long something outside the process has been keeping the server waiting, so that an error can
// name it and not whoever is queued behind it.
#pragma once

#include <set>
#include <string>
#include <utility>

#include "common/clock.h"
#include "common/mutex.h"

namespace shardkeep::server {

// Thread-safe.
class Waits {
 public:
  // One wait, for as long as this lives.
  class Scope {
   public:
    explicit Scope(Waits& waits) : waits_(waits) {
      const MutexLock lock(waits_.mu_);
      began_ = waits_.began_.insert(Clock::Real().Steady());
    }
    ~Scope() {
      const MutexLock lock(waits_.mu_);
      waits_.began_.erase(began_);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    Waits& waits_;
    std::multiset<absl::Time>::iterator began_;
  };

  // `what` is such as "its disk".
  explicit Waits(std::string what) : what_(std::move(what)) {}

  const std::string& what() const { return what_; }
  // What is being waited for, if a wait has lasted that long. Otherwise empty.
  std::string LongerThan(absl::Duration limit) const {
    const MutexLock lock(mu_);
    return !began_.empty() && Clock::Real().Steady() - *began_.begin() > limit ? what_ : "";
  }

 private:
  const std::string what_;
  mutable Mutex mu_;
  std::multiset<absl::Time> began_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep::server
