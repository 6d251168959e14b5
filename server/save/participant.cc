#include "server/save/participant.h"

#include "common/status.h"
#include "shardkeep/v1/planning.pb.h"

namespace shardkeep::server {
namespace {

constexpr int kMaxRewrites = 3;

}  // namespace

Participant::~Participant() {
  if (save_) save_->Leave(seat_);
}

absl::Status Participant::Join(const SaveTerms& terms, const v1::Member& member, Seat seat) {
  ASSIGN_OR_RETURN(presence_, attempts_.Enter(terms.name.project(), member));
  seat_ = std::move(seat);
  seat_.process = presence_->process();
  ASSIGN_OR_RETURN(Saves::Joined joined, saves_.Join(seat_, terms));
  if (auto* earlier = std::get_if<SaveOutcome>(&joined)) {
    earlier_outcome_ = std::move(*earlier);
  } else {
    save_ = std::get<std::shared_ptr<OpenSave>>(std::move(joined));
  }
  return absl::OkStatus();
}

Participant::News Participant::Poll() {
  if (earlier_outcome_) return *earlier_outcome_;
  if (!save_) return OpenSave::Nothing();
  if (std::exchange(needs_plan_, false)) return SendPlan();
  if (assignment_ && !assignment_->sent() && plan_) return &*assignment_;
  return std::visit(
      [this]<typename Kind>(Kind news) -> News {
        if constexpr (std::is_same_v<Kind, Task>) {
          absl::Status assigned = Assign(std::move(news), {});
          if (!assigned.ok()) assigned = GiveUp(assigned);
          return assigned.ok() ? Poll() : assigned;
        } else {
          return news;
        }
      },
      save_->Poll(seat_));
}

void Participant::OfferPlan(std::string_view fingerprint) {
  if (!save_->IsOpen()) return;
  const SaveTerms& terms = save_->terms();
  plan_ = steps_.plans.Find(terms.name.project(), seat_.rank, terms.world_size, fingerprint);
  ++(plan_ ? steps_.metrics.plan_cache_hits : steps_.metrics.plan_cache_misses);
  needs_plan_ = plan_ == nullptr;
  if (plan_) save_->SubmitPlan(seat_, plan_);
}

absl::Status Participant::SubmitPlan(LocalPlan plan) {
  const SaveTerms& terms = save_->terms();
  ASSIGN_OR_RETURN(
      plan_, steps_.plans.Add(terms.name.project(), seat_.rank, terms.world_size, std::move(plan)));
  save_->SubmitPlan(seat_, plan_);
  return absl::OkStatus();
}

absl::Status Participant::Assign(Task task, std::vector<PackId> lost_packs) {
  done_bytes_ = 0;
  ASSIGN_OR_RETURN(assignment_, Assignment::Make(catalog_, std::move(task), std::move(lost_packs)));
  if (seat_.sends_deltas) assignment_->ListKnownPlaces(steps_.contents.packs());
  return absl::OkStatus();
}

absl::Status Participant::AddReport(const v1::ReportPage& page) {
  if (!assignment_ || !assignment_->sent()) return InvalidArgument("it has nothing to report on");
  RETURN_IF_ERROR(assignment_->AddReport(page));
  if (!page.last()) return absl::OkStatus();
  RETURN_IF_ERROR(leases_.Confirm(StemOf(save_->terms().id)));
  ASSIGN_OR_RETURN(std::optional<RankReport> report, assignment_->Check(catalog_, steps_.contents));
  if (!report) {
    if (++rewrites_ > kMaxRewrites) return Damaged("the packs that it writes keep being lost");
    return Assign(assignment_->task(), assignment_->lost_packs());
  }
  assignment_.reset();
  save_->SubmitReport(seat_, *std::move(report));
  return absl::OkStatus();
}

void Participant::Progress(std::optional<uint64_t> done_bytes) {
  if (!done_bytes) return save_->Progress(seat_, std::nullopt);
  if (*done_bytes <= done_bytes_) return;
  done_bytes_ = *done_bytes;
  save_->Progress(seat_, std::min<uint64_t>(done_bytes_, INT64_MAX));
}

absl::Status Participant::GiveUp(const absl::Status& why) {
  if (absl::IsUnavailable(why)) return why;
  assignment_.reset();
  needs_plan_ = false;
  save_->GiveUp(seat_, why);
  // A rank that left now could begin its next save before this one's commit has landed.
  if (plan_ && save_->IsCommitting()) return absl::OkStatus();
  return save_->IsOpen() ? why : absl::OkStatus();
}

}  // namespace shardkeep::server
