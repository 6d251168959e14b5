// The threads for one kind of call, and the limit on how many such calls are served at once.
#pragma once

#include <list>
#include <memory>

#include "server/base/threads.h"

namespace shardkeep {

// Thread-safe. A call that waits its turn is not read from, so it costs next to no memory.
class Lane {
 public:
  // Its methods are called under the lane's lock.
  class Occupant {
   public:
    virtual ~Occupant() = default;
    virtual void Admit() = 0;
    virtual void EvictIfIdleFor(absl::Duration limit) = 0;
  };

  static constexpr size_t kUnlimited = SIZE_MAX;

  Lane(int threads, size_t capacity) : capacity_(capacity), threads_(threads) {}

  ThreadPool& threads() { return threads_; }

  // Admits occupants in order of arrival. Each must Leave before it is destroyed.
  void Enter(Occupant& occupant);
  void Leave(Occupant& occupant);

  // Keeps stalled clients from holding the places that others are waiting for.
  void EvictIdle(absl::Duration limit);

 private:
  void AdmitWaiting() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const size_t capacity_;
  Mutex mu_;
  std::list<Occupant*> admitted_ ABSL_GUARDED_BY(mu_);
  std::list<Occupant*> waiting_ ABSL_GUARDED_BY(mu_);
  ThreadPool threads_;
};

}  // namespace shardkeep
