// PlanningService.Save: one rank's side of a save.
#include "common/status.h"
#include "common/text.h"
#include "server/cluster/roster.h"
#include "server/rpc/methods.h"
#include "server/store/store.h"
#include "shardkeep/v1/planning.pb.h"
#include "transport/convert.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kDefaultTimeout = absl::Minutes(5);
constexpr absl::Duration kMaxTimeout = absl::Hours(24 * 365);
constexpr int kMaxRewrites = 3;
constexpr size_t kMaxFailureBytes = 1000;

absl::StatusOr<SaveTerms> TermsOf(const v1::JoinSave& join) {
  ASSIGN_OR_RETURN(const CheckpointName name, CheckpointName::ParseExact(join.name()));
  RETURN_IF_ERROR(ValidateMember(join.member()));
  if (join.request_id() == 0) return InvalidArgument("a save needs a request id");
  SaveTerms terms{.id = SaveId{CallId("save", name.full(), join.member(), join.request_id())},
                  .name = name,
                  .job = join.member().job(),
                  .world_size = static_cast<int>(join.member().world_size()),
                  .overwrite = join.overwrite(),
                  .step = join.has_step() ? join.step() : name.DefaultStep(),
                  .has_options = !join.has_failure()};
  if (join.base().empty()) return terms;
  ASSIGN_OR_RETURN(terms.base, CheckpointName::Parse(join.base()));
  if (terms.base->project() != name.project()) {
    return InvalidArgument("{}: its base {} is in another project", name.full(), join.base());
  }
  return terms;
}

// Gathers a local plan from its pages.
class PlanPages {
 public:
  absl::Status Add(const v1::PlanPage& page) {
    bytes_ += page.ByteSizeLong();
    RETURN_IF_ERROR(CheckLimit("bytes in a plan", bytes_, kMaxPlanBytes));
    RETURN_IF_ERROR(CheckLimit("entries", entries_.size() + page.entries_size(), kMaxEntries));
    RETURN_IF_ERROR(CheckLimit("shards", shards_.size() + page.shards_size(), kMaxShards));
    for (const v1::Entry& entry : page.entries()) {
      ASSIGN_OR_RETURN(entries_.emplace_back(), FromProto(entry));
    }
    for (const v1::PlanShard& shard : page.shards()) {
      shards_.push_back({shard.entry(), FromProto(shard.box())});
    }
    return absl::OkStatus();
  }

  LocalPlan Finish() && {
    return {std::make_shared<const std::vector<Entry>>(std::move(entries_)), std::move(shards_)};
  }

 private:
  size_t bytes_ = 0;
  std::vector<Entry> entries_;
  std::vector<LocalShard> shards_;
};

class SaveHandler final : public Handler {
 public:
  explicit SaveHandler(CallContext context)
      : store_(context.store()),
        roster_(*context.roles.roster),
        caller_(std::move(context.caller)) {
    seat_.wake = std::move(context.wake);
  }

  ~SaveHandler() override {
    if (save_) save_->Leave(seat_);
  }

  Step Poll() override {
    v1::SaveResponse response;
    if (told_outcome_) return absl::OkStatus();
    if (outcome_) {
      told_outcome_ = true;
      *response.mutable_committed()->mutable_checkpoint() = outcome_->checkpoint;
      response.mutable_committed()->mutable_differing_keys()->Assign(
          outcome_->differing_keys.begin(), outcome_->differing_keys.end());
    } else if (std::exchange(needs_plan_, false)) {
      response.set_send_plan(true);
    } else if (assignment_ && !assignment_->sent() && plan_) {
      v1::AssignmentPage& page = *response.mutable_assignment();
      assignment_->NextPage(&page);
      if (page.last()) RETURN_IF_ERROR(Complete(page));
    } else {
      return save_ ? Relay(save_->Poll(seat_)) : Wait();
    }
    return Encode(response);
  }

  absl::Status OnRequest(const Inbound& frame) override {
    v1::SaveRequest request;
    absl::Status status = Decode(frame, &request).status();
    if (status.ok()) status = Handle(request);
    return status.ok() || !save_ ? status : GiveUp(Annotate(status, Rank()));
  }

  absl::Status OnRequestsEnd() override {
    requests_ended_ = true;
    return save_ ? absl::OkStatus() : InvalidArgument("a save begins with `join`");
  }

 private:
  std::string Rank() const { return fmt::format("rank {}", seat_.rank); }

  absl::Status Complete(v1::AssignmentPage& page) {
    page.mutable_plan_fingerprint()->assign(plan_->fingerprint.encoded());
    page.set_attempt(save_->attempt());
    ASSIGN_OR_RETURN(const std::vector<std::string> servers, roster_.Serving());
    const size_t first = Number(save_->terms().id) % servers.size() + seat_.rank;
    for (size_t i = 0; i < servers.size(); ++i)
      page.add_data_servers(servers[(first + i) % servers.size()]);
    return absl::OkStatus();
  }

  Step Relay(OpenSave::News news) {
    if (const auto* failure = std::get_if<absl::Status>(&news)) return *failure;
    if (std::holds_alternative<OpenSave::Nothing>(news)) {
      if (!requests_ended_ || (plan_ && !assignment_)) return Wait();
      // A broken connection looks the same, so this ends the stream but not the save.
      return InvalidArgument("{} ended its requests before its last {} page", Rank(),
                             plan_ ? "report" : "plan");
    }
    if (std::holds_alternative<OpenSave::Heartbeat>(news)) {
      v1::SaveResponse response;
      response.set_waiting(true);
      return Encode(response);
    }
    if (auto* outcome = std::get_if<SaveOutcome>(&news)) {
      outcome_ = std::move(*outcome);
    } else if (const absl::Status made = Assign(std::get<Task>(std::move(news)), {}); !made.ok()) {
      if (const absl::Status fatal = GiveUp(made); !fatal.ok()) return fatal;
    }
    return Poll();
  }

  // Fails the save for every rank. This one then hears of it as the others do.
  absl::Status GiveUp(const absl::Status& why) {
    if (absl::IsUnavailable(why)) return why;
    assignment_.reset();
    needs_plan_ = false;
    save_->GiveUp(seat_, why);
    // A rank that left now could begin its next save before this one's commit has landed.
    if (plan_ && save_->IsCommitting()) return absl::OkStatus();
    return save_->IsOpen() ? why : absl::OkStatus();
  }

  absl::Status Handle(const v1::SaveRequest& request) {
    if (request.has_join() == (save_ != nullptr)) {
      return InvalidArgument("a save's first message, and only that, is `join`");
    }
    switch (request.step_case()) {
      case v1::SaveRequest::kJoin:
        return Join(request.join());
      case v1::SaveRequest::kPlan:
        return AddPlan(request.plan());
      case v1::SaveRequest::kReport:
        return AddReport(request.report());
      case v1::SaveRequest::kFailure:
        return Resign(request.failure());
      case v1::SaveRequest::kProgressBytes:
        if (request.progress_bytes() > done_bytes_) {
          done_bytes_ = request.progress_bytes();
          save_->Progress(seat_, std::min<uint64_t>(done_bytes_, INT64_MAX));
        }
        Hear(request.heard());
        return absl::OkStatus();
      default:
        return InvalidArgument("the message has no step that this server knows");
    }
  }

  absl::Status Join(const v1::JoinSave& join) {
    RETURN_IF_ERROR(caller_.Require(Right::kWrite, ProjectOf(join.name())));
    ASSIGN_OR_RETURN(const SaveTerms terms, TermsOf(join));
    RETURN_IF_ERROR(roster_.Serving().status());
    // This may be the retry of a commit that was left in doubt.
    RETURN_IF_ERROR(store_.ledger.TrySettle());
    ASSIGN_OR_RETURN(presence_, store_.attempts.Enter(terms.name.project(), join.member()));
    seat_.rank = static_cast<int>(join.member().rank());
    seat_.request_id = join.request_id();
    seat_.process = presence_->process();
    seat_.last_attempt = join.attempt();
    seat_.labels = {join.labels().begin(), join.labels().end()};
    seat_.timeout = join.timeout_ms() == 0
                        ? kDefaultTimeout
                        : std::min(absl::Milliseconds(1.0 * join.timeout_ms()), kMaxTimeout);
    ASSIGN_OR_RETURN(Saves::Joined joined, store_.saves.Join(seat_, terms));
    if (auto* earlier = std::get_if<SaveOutcome>(&joined)) {
      outcome_ = std::move(*earlier);
      return absl::OkStatus();
    }
    save_ = std::get<std::shared_ptr<OpenSave>>(std::move(joined));
    if (join.has_failure()) return Resign(join.failure());
    RETURN_IF_ERROR(ValidateLabels(seat_.labels));
    if (join.plan_fingerprint().empty() || !save_->IsOpen()) return absl::OkStatus();

    plan_ = store_.plans.Find(terms.name.project(), seat_.rank, terms.world_size,
                              join.plan_fingerprint());
    ++(plan_ ? store_.metrics->plan_cache_hits : store_.metrics->plan_cache_misses);
    needs_plan_ = plan_ == nullptr;
    if (plan_) save_->SubmitPlan(seat_, plan_);
    return absl::OkStatus();
  }

  void Hear(const v1::Heartbeat& heard) {
    if (heard.advancing()) save_->Progress(seat_, std::nullopt);
    if (heard.waiting_for().empty()) return;
    save_->NoteHoldUp(seat_, Printable(Shorten(heard.waiting_for(), kMaxFailureBytes)));
  }

  absl::Status Resign(std::string_view text) {
    return GiveUp(Error({Reason::kRankFailed, {}, {seat_.rank}}, "{} failed: {}", Rank(),
                        Printable(Shorten(text, kMaxFailureBytes))));
  }

  absl::Status AddPlan(const v1::PlanPage& page) {
    if (plan_) return InvalidArgument("its plan is known already");
    RETURN_IF_ERROR(pages_.Add(page));
    if (page.entries_size() + page.shards_size() > 0) save_->Progress(seat_, std::nullopt);
    if (!page.last()) return absl::OkStatus();
    const SaveTerms& terms = save_->terms();
    ASSIGN_OR_RETURN(plan_, store_.plans.Add(terms.name.project(), seat_.rank, terms.world_size,
                                             std::move(pages_).Finish()));
    save_->SubmitPlan(seat_, plan_);
    return absl::OkStatus();
  }

  absl::Status Assign(Task task, std::vector<PackId> lost_packs) {
    done_bytes_ = 0;
    ASSIGN_OR_RETURN(assignment_,
                     Assignment::Make(store_.catalog, std::move(task), std::move(lost_packs)));
    return absl::OkStatus();
  }

  absl::Status AddReport(const v1::ReportPage& page) {
    if (!assignment_ || !assignment_->sent()) return InvalidArgument("it has nothing to report on");
    RETURN_IF_ERROR(assignment_->AddReport(page));
    if (!page.last()) return absl::OkStatus();
    RETURN_IF_ERROR(caller_.Require(Right::kWrite, save_->terms().name.project()));
    RETURN_IF_ERROR(store_.leases.Confirm(save_->terms().id));
    ASSIGN_OR_RETURN(std::optional<RankReport> report,
                     assignment_->Check(store_.catalog, store_.contents));
    if (!report) {
      if (++rewrites_ > kMaxRewrites) return Damaged("the packs that it writes keep being lost");
      return Assign(assignment_->task(), assignment_->lost_packs());
    }
    assignment_.reset();
    save_->SubmitReport(seat_, *std::move(report));
    return absl::OkStatus();
  }

  Store& store_;
  Roster& roster_;
  const Caller caller_;
  std::unique_ptr<Attempts::Presence> presence_;
  Seat seat_;
  std::shared_ptr<OpenSave> save_;
  bool needs_plan_ = false;
  PlanPages pages_;
  std::shared_ptr<const KnownPlan> plan_;
  std::optional<Assignment> assignment_;
  uint64_t done_bytes_ = 0;
  int rewrites_ = 0;
  std::optional<SaveOutcome> outcome_;
  bool told_outcome_ = false;
  bool requests_ended_ = false;
};

}  // namespace

std::unique_ptr<Handler> MakeSaveHandler(CallContext context) {
  return std::make_unique<SaveHandler>(std::move(context));
}

}  // namespace shardkeep
