#include "server/rpc/lane.h"

#include "common/clock.h"

namespace shardkeep::server {

void Lane::Enter(Occupant& occupant, const std::string& party) {
  const MutexLock lock(mu_);
  // Where nobody waits, there is nothing to share out.
  const auto [named, is_new] = by_name_.try_emplace(capacity_ == kUnlimited ? "" : party);
  if (is_new) named->second = parties_.insert(parties_.end(), {named->first});
  std::list<Occupant*>& waiting = named->second->waiting;
  places_[&occupant] = {named->second, waiting.insert(waiting.end(), &occupant)};
  AdmitWaiting();
}

void Lane::Leave(Occupant& occupant) {
  const MutexLock lock(mu_);
  const auto found = places_.extract(&occupant);
  if (found.empty()) return;
  const auto& [party, in_party, admitted] = found.mapped();
  (admitted ? party->admitted : party->waiting).erase(in_party);
  if (admitted) {
    --admitted_;
    parties_.splice(parties_.end(), parties_, party);
  }
  if (party->admitted.empty() && party->waiting.empty()) {
    by_name_.erase(party->name);
    parties_.erase(party);
  }
  AdmitWaiting();
}

Lane::Parties::iterator Lane::NextParty() {
  auto best = parties_.end();
  if (admitted_ == capacity_) return best;
  for (auto party = parties_.begin(); party != parties_.end(); ++party) {
    if (party->waiting.empty()) continue;
    if (party->admitted.empty()) return party;
    if (best == parties_.end() || party->admitted.size() < best->admitted.size()) best = party;
  }
  return admitted_ < capacity_ - capacity_ / 8 ? best : parties_.end();
}

void Lane::AdmitWaiting() {
  for (auto party = NextParty(); party != parties_.end(); party = NextParty()) {
    party->admitted.splice(party->admitted.end(), party->waiting, party->waiting.begin());
    parties_.splice(parties_.end(), parties_, party);
    places_.at(party->admitted.back()).admitted = true;
    ++admitted_;
    party->admitted.back()->Admit();
  }
  has_queue_ = admitted_ < places_.size();
}

void Lane::Tick(absl::Duration idle_limit) {
  const absl::Time now = Clock::Real().Steady();
  const MutexLock lock(mu_);
  for (const auto& [occupant, place] : places_) {
    occupant->BeatIfDue(now);
    if (place.admitted && has_queue_) occupant->EvictIfIdleFor(idle_limit);
  }
}

}  // namespace shardkeep::server
