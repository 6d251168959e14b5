// Where a rank finds the save that it belongs to.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <variant>
#include <vector>

#include "server/save/open_save.h"

namespace shardkeep::server {

// Thread-safe. Deadlines and `status` need its lock, so that is never held across I/O.
class Saves {
 public:
  Saves(const SaveSteps& steps, const Catalog& catalog, Ledger& ledger, Attempts& attempts,
        Leases& leases, const Clock& clock)
      : steps_(steps),
        catalog_(catalog),
        ledger_(ledger),
        attempts_(attempts),
        leases_(leases),
        clock_(clock) {}

  // The save that the seat is now in, or the outcome if this request has committed before.
  using Joined = std::variant<std::shared_ptr<OpenSave>, SaveOutcome>;
  absl::StatusOr<Joined> Join(const Seat& seat, const SaveTerms& terms);

  const SaveSteps& steps() const { return steps_; }

  void Tick();
  std::vector<std::shared_ptr<OpenSave>> Open() const;

  // From now on new saves are UNAVAILABLE, so that their ranks wait for the next server.
  void Drain();

 private:
  static constexpr int kCommitThreads = 16;

  absl::StatusOr<Joined> JoinOpen(const Seat& seat, const SaveTerms& terms,
                                  const absl::StatusOr<uint64_t>& to_replace)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const SaveSteps steps_;
  const Catalog& catalog_;
  Ledger& ledger_;
  Attempts& attempts_;
  Leases& leases_;
  const Clock& clock_;

  mutable Mutex mu_;
  std::map<SaveId, std::shared_ptr<OpenSave>> saves_ ABSL_GUARDED_BY(mu_);
  std::atomic<uint64_t> departures_ = 0;  // From saves_. It changes only under the lock.
  bool draining_ ABSL_GUARDED_BY(mu_) = false;
  ThreadPool committers_{kCommitThreads};  // Last, since its tasks use the rest.
};

}  // namespace shardkeep::server
