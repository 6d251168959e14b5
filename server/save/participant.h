// One rank's part in one save, for as long as its stream lasts: its plan, its assignments and its
// reports. OpenSave is what the ranks share.
#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <variant>

#include "server/save/saves.h"

namespace shardkeep::server {

// Use it from one thread at a time. Destroying it leaves the save, to which the rank may come back.
class Participant {
 public:
  struct SendPlan {};
  // An assignment's next page is due. A status ends the stream.
  using News = std::variant<OpenSave::Nothing, OpenSave::Heartbeat, SendPlan, Assignment*,
                            SaveOutcome, absl::Status>;

  Participant(Saves& saves, const Catalog& catalog, Attempts& attempts, Leases& leases)
      : saves_(saves),
        steps_(saves.steps()),
        catalog_(catalog),
        attempts_(attempts),
        leases_(leases) {}
  ~Participant();

  // Sets the seat's process. After OK, the rank is in a save unless its request had committed.
  absl::Status Join(const SaveTerms& terms, const v1::Member& member, Seat seat);
  bool in_save() const { return save_ != nullptr; }

  // The rest but Poll are for a rank that is in a save. Their failures are for GiveUp.
  const OpenSave& save() const { return *save_; }
  int rank() const { return seat_.rank; }
  // Null until it is known.
  const KnownPlan* plan() const { return plan_.get(); }
  bool owes_report() const { return assignment_.has_value(); }

  News Poll();

  // If the plan is not in the cache, the next news is SendPlan.
  void OfferPlan(std::string_view fingerprint);
  absl::Status SubmitPlan(LocalPlan plan);
  // Checks the whole report after its last page. Packs that are not there lead to a new assignment.
  absl::Status AddReport(const v1::ReportPage& page);

  // Without `done_bytes`, it always counts as progress.
  void Progress(std::optional<uint64_t> done_bytes);
  void NoteHoldUp(std::string what) { save_->NoteHoldUp(seat_, std::move(what)); }
  // Fails the save for every rank. OK if this one is to hear of it through Poll, as the others do.
  absl::Status GiveUp(const absl::Status& why);

 private:
  absl::Status Assign(Task task, std::vector<PackId> lost_packs);

  Saves& saves_;
  const SaveSteps& steps_;
  const Catalog& catalog_;
  Attempts& attempts_;
  Leases& leases_;

  std::unique_ptr<Attempts::Presence> presence_;
  Seat seat_;
  std::shared_ptr<OpenSave> save_;
  std::optional<SaveOutcome> earlier_outcome_;
  bool needs_plan_ = false;
  std::shared_ptr<const KnownPlan> plan_;
  std::optional<Assignment> assignment_;
  uint64_t done_bytes_ = 0;
  int rewrites_ = 0;
};

}  // namespace shardkeep::server
