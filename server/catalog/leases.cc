#include "server/catalog/leases.h"

#include "server/catalog/ledger.h"

namespace shardkeep::server {

Lease::Lease(Leases& leases, Leased what) : leases_(leases), what_(what) {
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

absl::Status Leases::Confirm(Leased what) {
  if (const MutexLock lock(mu_); !claimed_.contains(what)) return absl::OkStatus();
  return ledger_.CatchUp();
}

bool Leases::Claim(Leased what) {
  const MutexLock lock(mu_);
  const auto holders = held_.find(what);
  if (holders != held_.end() && !holders->second.AreGone(clock_.Steady())) return false;
  claimed_.insert(what);
  return true;
}

void Leases::DropClaims() {
  const MutexLock lock(mu_);
  claimed_.clear();
  absl::erase_if(held_, [now = clock_.Steady()](const auto& it) { return it.second.AreGone(now); });
}

}  // namespace shardkeep::server
