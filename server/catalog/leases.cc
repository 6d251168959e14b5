#include "server/catalog/leases.h"

namespace shardkeep {

Lease::Lease(Leases& leases, Leased what) : leases_(leases), what_(what) {
  const MutexLock begin(leases_.begin_mu_);
  const MutexLock lock(leases_.mu_);
  ++leases_.held_[what_].count;
}

Lease::~Lease() {
  const MutexLock lock(leases_.mu_);
  Leases::Holders& holders = leases_.held_[what_];
  if (--holders.count == 0 && holders.lingers_until == absl::InfinitePast()) {
    leases_.held_.erase(what_);
  }
}

void Lease::Linger() const {
  const MutexLock lock(leases_.mu_);
  leases_.held_[what_].lingers_until = leases_.clock_.Steady() + leases_.period_;
}

absl::Status Leases::Exclusively(absl::FunctionRef<absl::Status(IsLeased)> condemn) {
  const MutexLock begin(begin_mu_);
  {
    const MutexLock lock(mu_);
    absl::erase_if(held_, [now = clock_.Steady()](const auto& held) {
      return held.second.count == 0 && held.second.lingers_until <= now;
    });
  }
  return condemn([&](Leased what) {
    const MutexLock lock(mu_);
    return held_.contains(what);
  });
}

}  // namespace shardkeep
