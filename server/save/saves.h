// Where a rank finds the save that it belongs to.
#pragma once

#include <map>
#include <memory>
#include <variant>
#include <vector>

#include "server/save/open_save.h"

namespace shardkeep {

// Thread-safe.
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

  void Tick();
  std::vector<std::shared_ptr<OpenSave>> Open() const;

  // From now on new saves are UNAVAILABLE, so that their ranks wait for the next server.
  void Drain();

 private:
  const SaveSteps steps_;
  const Catalog& catalog_;
  Ledger& ledger_;
  Attempts& attempts_;
  Leases& leases_;
  const Clock& clock_;

  mutable Mutex mu_;
  std::map<SaveId, std::shared_ptr<OpenSave>> saves_ ABSL_GUARDED_BY(mu_);
  bool draining_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace shardkeep
