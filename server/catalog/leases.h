// What the collector must leave alone although no checkpoint names it: manifests that are being
// read, reused or committed, and the packs of open saves.
//
// Leases live in memory. After a start, the collector waits one lease period for holders to return.
#pragma once

#include <cstdint>
#include <memory>
#include <variant>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "common/mutex.h"
#include "server/base/clock.h"
#include "server/base/ids.h"

namespace shardkeep {

using Leased = std::variant<ManifestId, SaveId>;

class Leases;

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

// Thread-safe. A lease protects only what was not yet condemned, so take it first, then settle
// the ledger, and then look.
class Leases {
 public:
  using IsLeased = absl::FunctionRef<bool(Leased)>;

  Leases(const Clock& clock, absl::Duration period) : clock_(clock), period_(period) {}

  absl::Duration period() const { return period_; }

  // No lease begins until `condemn` has returned. Never call it from inside Ledger::Append.
  absl::Status Exclusively(absl::FunctionRef<absl::Status(IsLeased)> condemn);

 private:
  friend class Lease;
  struct Holders {
    int count = 0;
    absl::Time lingers_until = absl::InfinitePast();
  };

  const Clock& clock_;
  const absl::Duration period_;
  Mutex begin_mu_ ABSL_ACQUIRED_BEFORE(mu_);
  Mutex mu_;
  absl::flat_hash_map<Leased, Holders> held_ ABSL_GUARDED_BY(mu_);
};

}  // namespace shardkeep
