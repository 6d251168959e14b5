#include "server/save/saves.h"

#include "common/limits.h"
#include "common/status.h"

namespace shardkeep::server {

// A save leaves saves_ only after its outcome is in the catalog, so a retry finds one or the other.
// The catalog is read without the lock, and so is read again if a save has left meanwhile.
absl::StatusOr<Saves::Joined> Saves::Join(const Seat& seat, const SaveTerms& terms) {
  RETURN_IF_ERROR(ledger_.TrySettle());  // This may be the retry of a commit left in doubt.
  for (;;) {
    const uint64_t departures = departures_;
    ASSIGN_OR_RETURN(const std::optional<v1::OutcomeRow> earlier,
                     catalog_.Outcome(Number(terms.id)));
    if (earlier && seat.rank < earlier->request_ids_size() &&
        earlier->request_ids(seat.rank) == seat.request_id &&
        earlier->checkpoint().name() == terms.name.full()) {
      return SaveOutcome{earlier->checkpoint(),
                         {earlier->differing_keys().begin(), earlier->differing_keys().end()}};
    }
    const absl::StatusOr<uint64_t> to_replace =
        steps_.checkpoints.VersionToReplace(terms.name, terms.overwrite);
    const MutexLock lock(mu_);
    if (departures == departures_) return JoinOpen(seat, terms, to_replace);
  }
}

absl::StatusOr<Saves::Joined> Saves::JoinOpen(const Seat& seat, const SaveTerms& terms,
                                              const absl::StatusOr<uint64_t>& to_replace) {
  if (const auto found = saves_.find(terms.id); found != saves_.end()) {
    if (found->second->terms().name.full() != terms.name.full()) {
      return absl::UnavailableError("another save has the same id");
    }
    if (found->second->Join(seat, terms)) return found->second;
    ++departures_;
  }

  if (draining_) return absl::UnavailableError("the server is shutting down");
  RETURN_IF_ERROR(ledger_.Health());
  RETURN_IF_ERROR(CheckLimit("open saves", saves_.size() + 1, kMaxOpenSaves));
  auto save = std::make_shared<OpenSave>(terms, to_replace, steps_, committers_, attempts_, leases_,
                                         clock_);
  CHECK(save->Join(seat, terms));
  return saves_[terms.id] = std::move(save);
}

void Saves::Tick() {
  const MutexLock lock(mu_);
  departures_ += std::erase_if(saves_, [](const auto& save) { return !save.second->Tick(); });
}

std::vector<std::shared_ptr<OpenSave>> Saves::Open() const {
  const MutexLock lock(mu_);
  std::vector<std::shared_ptr<OpenSave>> open;
  for (const auto& [id, save] : saves_) {
    if (save->IsOpen()) open.push_back(save);
  }
  return open;
}

void Saves::Drain() {
  const MutexLock lock(mu_);
  draining_ = true;
}

}  // namespace shardkeep::server
