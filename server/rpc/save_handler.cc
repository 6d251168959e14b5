// PlanningService.Save: one rank's side of a save.
#include "common/status.h"
#include "common/text.h"
#include "server/cluster/roster.h"
#include "server/rpc/methods.h"
#include "server/save/participant.h"
#include "server/store/store.h"
#include "shardkeep/v1/planning.pb.h"
#include "transport/convert.h"

namespace shardkeep::server {
namespace {

constexpr absl::Duration kDefaultTimeout = absl::Minutes(5);
constexpr absl::Duration kMaxTimeout = absl::Hours(24 * 365);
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
      shards_.Add(shard.entry(), FromProto(shard.box()));
    }
    return absl::OkStatus();
  }

  LocalPlan Finish() && {
    return {std::make_shared<const std::vector<Entry>>(std::move(entries_)), std::move(shards_)};
  }

 private:
  size_t bytes_ = 0;
  std::vector<Entry> entries_;
  ShardList shards_;
};

Seat SeatOf(const v1::JoinSave& join, Waker wake) {
  return {.rank = static_cast<int>(join.member().rank()),
          .request_id = join.request_id(),
          .last_attempt = join.attempt(),
          .notes = {{join.labels().begin(), join.labels().end()},
                    join.parent(),
                    join.original_id(),
                    join.fills_gap()},
          .sends_deltas = join.deltas(),
          .timeout = join.timeout_ms() == 0
                         ? kDefaultTimeout
                         : std::min(absl::Milliseconds(1.0 * join.timeout_ms()), kMaxTimeout),
          .wake = std::move(wake)};
}

class SaveHandler final : public Handler {
 public:
  explicit SaveHandler(CallContext context)
      : context_(std::move(context)),
        rank_(context_.store().saves, context_.store().catalog, context_.store().attempts,
              context_.store().leases) {}

  Step Poll() override {
    if (told_outcome_) return absl::OkStatus();
    const Participant::News news = rank_.Poll();
    if (const auto* failure = std::get_if<absl::Status>(&news)) return *failure;
    if (std::holds_alternative<OpenSave::Nothing>(news)) return WaitUnlessNothingCanCome();
    v1::SaveResponse response;
    if (const auto* outcome = std::get_if<SaveOutcome>(&news)) {
      told_outcome_ = true;
      *response.mutable_committed()->mutable_checkpoint() = outcome->checkpoint;
      response.mutable_committed()->mutable_differing_keys()->Assign(
          outcome->differing_keys.begin(), outcome->differing_keys.end());
    } else if (Assignment* const* assignment = std::get_if<Assignment*>(&news)) {
      v1::AssignmentPage& page = *response.mutable_assignment();
      (*assignment)->NextPage(&page);
      if (page.last()) RETURN_IF_ERROR(Complete(page));
    } else if (std::holds_alternative<Participant::SendPlan>(news)) {
      response.set_send_plan(true);
    } else {
      response.set_waiting(true);
    }
    return Encode(response);
  }

  absl::Status OnRequest(const Inbound& frame) override {
    google::protobuf::Arena arena;
    auto& request = *google::protobuf::Arena::CreateMessage<v1::SaveRequest>(&arena);
    absl::Status status = Decode(frame, &request).status();
    if (status.ok()) status = Handle(request);
    return status.ok() || !rank_.in_save() ? status : rank_.GiveUp(Annotate(status, Rank()));
  }

  absl::Status OnRequestsEnd() override {
    requests_ended_ = true;
    return rank_.in_save() ? absl::OkStatus() : InvalidArgument("a save begins with `join`");
  }

 private:
  std::string Rank() const { return fmt::format("rank {}", rank_.rank()); }

  Step WaitUnlessNothingCanCome() const {
    const bool has_plan = rank_.plan() != nullptr;
    if (!requests_ended_ || (has_plan && !rank_.owes_report())) return Wait();
    // A broken connection looks the same, so this ends the stream but not the save.
    return InvalidArgument("{} ended its requests before its last {} page", Rank(),
                           has_plan ? "report" : "plan");
  }

  absl::Status Complete(v1::AssignmentPage& page) const {
    page.mutable_plan_fingerprint()->assign(rank_.plan()->fingerprint.encoded());
    page.set_direct(context_.roles.direct);
    page.set_attempt(rank_.save().attempt());
    ASSIGN_OR_RETURN(const std::vector<std::string> servers, context_.roles.roster->Serving());
    const size_t first = Number(rank_.save().terms().id) % servers.size() + rank_.rank();
    for (size_t i = 0; i < servers.size(); ++i)
      page.add_data_servers(servers[(first + i) % servers.size()]);
    return absl::OkStatus();
  }

  absl::Status Handle(const v1::SaveRequest& request) {
    if (request.has_join() == rank_.in_save()) {
      return InvalidArgument("a save's first message, and only that, is `join`");
    }
    switch (request.step_case()) {
      case v1::SaveRequest::kJoin:
        return Join(request.join());
      case v1::SaveRequest::kPlan:
        return AddPlan(request.plan());
      case v1::SaveRequest::kReport:
        // The token may have been revoked since the join.
        RETURN_IF_ERROR(
            context_.caller.Require(Right::kWrite, rank_.save().terms().name.project()));
        return rank_.AddReport(request.report());
      case v1::SaveRequest::kFailure:
        return Resign(request.failure());
      case v1::SaveRequest::kProgressBytes:
        rank_.Progress(request.progress_bytes());
        Hear(request.heard());
        return absl::OkStatus();
      default:
        return InvalidArgument("the message has no step that this server knows");
    }
  }

  absl::Status Join(const v1::JoinSave& join) {
    RETURN_IF_ERROR(context_.caller.Require(Right::kWrite, ProjectOf(join.name())));
    ASSIGN_OR_RETURN(const SaveTerms terms, TermsOf(join));
    RETURN_IF_ERROR(context_.roles.roster->Serving().status());
    const Seat seat = SeatOf(join, context_.wake);
    RETURN_IF_ERROR(rank_.Join(terms, join.member(), seat));
    if (!rank_.in_save()) return absl::OkStatus();
    if (join.has_failure()) return Resign(join.failure());
    RETURN_IF_ERROR(ValidateLabels(seat.notes.labels));
    if (!join.parent().empty()) RETURN_IF_ERROR(CheckpointName::ParseExact(join.parent()).status());
    if (!join.plan_fingerprint().empty()) rank_.OfferPlan(join.plan_fingerprint());
    return absl::OkStatus();
  }

  void Hear(const v1::Heartbeat& heard) {
    if (heard.advancing()) rank_.Progress(std::nullopt);
    if (heard.waiting_for().empty()) return;
    rank_.NoteHoldUp(Printable(Shorten(heard.waiting_for(), kMaxFailureBytes)));
  }

  absl::Status Resign(std::string_view text) {
    return rank_.GiveUp(Error({Reason::kRankFailed, {}, {rank_.rank()}}, "{} failed: {}", Rank(),
                              Printable(Shorten(text, kMaxFailureBytes))));
  }

  absl::Status AddPlan(const v1::PlanPage& page) {
    if (rank_.plan() != nullptr) return InvalidArgument("its plan is known already");
    RETURN_IF_ERROR(pages_.Add(page));
    if (page.entries_size() + page.shards_size() > 0) rank_.Progress(std::nullopt);
    return page.last() ? rank_.SubmitPlan(std::move(pages_).Finish()) : absl::OkStatus();
  }

  const CallContext context_;
  Participant rank_;
  PlanPages pages_;
  bool told_outcome_ = false;
  bool requests_ended_ = false;
};

}  // namespace

std::unique_ptr<Handler> MakeSaveHandler(CallContext context) {
  return std::make_unique<SaveHandler>(std::move(context));
}

}  // namespace shardkeep::server
