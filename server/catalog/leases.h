// What the collector must leave alone although no checkpoint names it: manifests that are being
// read, reused or committed, and the packs of open saves.
//
// Leases live in memory. After a start, the collector waits one lease period for holders to return.
#pragma once

#include <cstdint>
#include <memory>
#include <variant>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "common/clock.h"
#include "common/mutex.h"
#include "server/base/ids.h"

namespace shardkeep::server {

using Leased = std::variant<ManifestId, SaveStem>;

class Leases;
class Ledger;

// Ends when it is destroyed.
class Lease {
 public:
  Lease(Leases& leases, Leased what);
  ~Lease();
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  // Keeps it for one period from now, whatever happens to this object: the holder may be back.
  void Linger() const;

 private:
  Leases& leases_;
  const Leased what_;
};

// Thread-safe. A lease protects only what was not yet condemned, so take it, Confirm it, and only
// then look at the catalog. Taking one never waits.
class Leases {
 public:
  Leases(Ledger& ledger, const Clock& clock, absl::Duration period)
      : ledger_(ledger), clock_(clock), period_(period) {}

  absl::Duration period() const { return period_; }

  // After OK, the catalog shows whether `what` was condemned before its lease began. It waits for
  // the log only if the collector has a claim on that very thing.
  absl::Status Confirm(Leased what);

  // The collector claims whatever it is about to condemn, inside Ledger::Append. False if leased.
  bool Claim(Leased what);
  // For after an Append has succeeded, when no record is under way or in doubt.
  void DropClaims();

 private:
  friend class Lease;
  struct Holders {
    int count = 0;
    absl::Time lingers_until = absl::InfinitePast();

    bool AreGone(absl::Time now) const { return count == 0 && lingers_until <= now; }
  };

  Ledger& ledger_;
  const Clock& clock_;
  const absl::Duration period_;
  Mutex mu_;
  absl::flat_hash_map<Leased, Holders> held_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_set<Leased> claimed_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep::server
