#include "server/save/saves.h"

#include "common/limits.h"
#include "common/status.h"

namespace shardkeep {

absl::StatusOr<Saves::Joined> Saves::Join(const Seat& seat, const SaveTerms& terms) {
  const MutexLock lock(mu_);
  // A save leaves saves_ only after its outcome is in the catalog, so a retry finds one or the
  // other.
  ASSIGN_OR_RETURN(const std::optional<v1::OutcomeRow> earlier, catalog_.Outcome(Number(terms.id)));
  if (earlier && seat.rank < earlier->request_ids_size() &&
      earlier->request_ids(seat.rank) == seat.request_id &&
      earlier->checkpoint().name() == terms.name.full()) {
    return SaveOutcome{earlier->checkpoint(),
                       {earlier->differing_keys().begin(), earlier->differing_keys().end()}};
  }
  if (const auto found = saves_.find(terms.id); found != saves_.end()) {
    if (found->second->terms().name.full() != terms.name.full()) {
      return absl::UnavailableError("another save has the same id");
    }
    if (found->second->Join(seat, terms)) return found->second;
  }

  if (draining_) return absl::UnavailableError("the server is shutting down");
  RETURN_IF_ERROR(ledger_.Health());
  RETURN_IF_ERROR(CheckLimit("open saves", saves_.size() + 1, kMaxOpenSaves));
  auto save = std::make_shared<OpenSave>(terms, steps_, attempts_, leases_, clock_);
  CHECK(save->Join(seat, terms));
  return saves_[terms.id] = std::move(save);
}

void Saves::Tick() {
  const MutexLock lock(mu_);
  std::erase_if(saves_, [](const auto& save) { return !save.second->Tick(); });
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

}  // namespace shardkeep
