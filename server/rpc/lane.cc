#include "server/rpc/lane.h"

namespace shardkeep {

void Lane::Enter(Occupant& occupant) {
  if (capacity_ == kUnlimited) return occupant.Admit();
  const MutexLock lock(mu_);
  waiting_.push_back(&occupant);
  AdmitWaiting();
}

void Lane::Leave(Occupant& occupant) {
  const MutexLock lock(mu_);
  if (admitted_.remove(&occupant) == 0) waiting_.remove(&occupant);
  AdmitWaiting();
}

void Lane::AdmitWaiting() {
  while (!waiting_.empty() && admitted_.size() < capacity_) {
    admitted_.splice(admitted_.end(), waiting_, waiting_.begin());
    admitted_.back()->Admit();
  }
}

void Lane::EvictIdle(absl::Duration limit) {
  const MutexLock lock(mu_);
  if (waiting_.empty()) return;
  for (Occupant* occupant : admitted_) occupant->EvictIfIdleFor(limit);
}

}  // namespace shardkeep
