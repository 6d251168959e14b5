// The threads for one kind of call, and the limit on how many such calls are served at once.
//
// Calls belong to parties, such as the ranks of one job's save. A free place goes to the party that
// has the fewest, and the last eighth of the places only to parties that have none. So a small load
// starts at once beside a large save, or at worst when the next stream ends.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "server/base/threads.h"

namespace shardkeep::server {

// Thread-safe. A call that waits its turn is not read from, so it costs next to no memory.
class Lane {
 public:
  // Its methods are called under the lane's lock.
  class Occupant {
   public:
    virtual ~Occupant() = default;
    virtual void Admit() = 0;
    virtual void EvictIfIdleFor(absl::Duration limit) = 0;
    virtual void BeatIfDue(absl::Time now) = 0;
  };

  static constexpr size_t kUnlimited = SIZE_MAX;

  Lane(int threads, size_t capacity) : capacity_(capacity), threads_(threads) {}

  ThreadPool& threads() { return threads_; }

  // A party's occupants are admitted in order of arrival. Each must Leave before it is destroyed.
  void Enter(Occupant& occupant, const std::string& party);
  void Leave(Occupant& occupant);

  // Has heartbeats sent, and keeps stalled clients from holding places that others are waiting for.
  void Tick(absl::Duration idle_limit);

  // Counts the messages of admitted occupants, by which the others know that the queue is moving.
  void NoteMessage() { ++messages_; }
  uint64_t messages() const { return messages_; }
  bool has_queue() const { return has_queue_; }

 private:
  struct Party {
    std::string name;
    std::list<Occupant*> admitted = {};
    std::list<Occupant*> waiting = {};
  };
  using Parties = std::list<Party>;
  struct Place {
    Parties::iterator party;
    std::list<Occupant*>::iterator in_party;
    bool admitted = false;
  };

  // Or the end, if none may be admitted now.
  Parties::iterator NextParty() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void AdmitWaiting() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const size_t capacity_;
  std::atomic<uint64_t> messages_ = 0;
  std::atomic<bool> has_queue_ = false;
  Mutex mu_;
  Parties parties_ ABSL_GUARDED_BY(mu_);  // Least recently served first.
  std::map<std::string, Parties::iterator> by_name_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_map<Occupant*, Place> places_ ABSL_GUARDED_BY(mu_);
  size_t admitted_ ABSL_GUARDED_BY(mu_) = 0;
  ThreadPool threads_;
};

}  // namespace shardkeep::server
