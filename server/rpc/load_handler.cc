// PlanningService.Load: one rank's view of one checkpoint.
#include "common/status.h"
#include "server/cluster/roster.h"
#include "server/load/pages.h"
#include "server/rpc/methods.h"
#include "server/store/store.h"
#include "transport/convert.h"

namespace shardkeep::server {
namespace {

constexpr absl::Duration kBetweenEmptyPages = absl::Milliseconds(250);

class LoadHandler final : public Handler {
 public:
  explicit LoadHandler(CallContext context)
      : context_(std::move(context)), store_(context_.store()) {}

  Step Poll() override {
    if (open_) {
      if (const absl::Status opened = TryToOpen(); !opened.ok()) return opened;
      if (open_) return Hesitate();
    }
    if (reader_ && reader_->aborted()) {
      reader_->Close();
      return Error(absl::StatusCode::kAborted, "{}: an operator aborted this load", name_);
    }
    if (!listing_ && !reads_) return finished_ ? Step(absl::OkStatus()) : Wait();
    google::protobuf::Arena arena;
    auto& response = *google::protobuf::Arena::CreateMessage<v1::LoadResponse>(&arena);
    if (listing_) {
      NextListing(*response.mutable_listing());
    } else if (const absl::Status planned = NextReads(*response.mutable_plan()); !planned.ok()) {
      return Annotate(planned, name_);
    }
    return Encode(response);
  }

  absl::Status OnRequest(const Inbound& frame) override {
    google::protobuf::Arena arena;
    auto& request = *google::protobuf::Arena::CreateMessage<v1::LoadRequest>(&arena);
    RETURN_IF_ERROR(Decode(frame, &request).status());
    if (request.has_open() == (reader_ != nullptr)) {
      return InvalidArgument("a load's first message, and only that, is `open`");
    }
    switch (request.step_case()) {
      case v1::LoadRequest::kOpen:
        return Open(request.open());
      case v1::LoadRequest::kWants:
        return Annotate(Want(request.wants()), name_);
      case v1::LoadRequest::kProgressBytes:
        reader_->Progress(std::min<uint64_t>(request.progress_bytes(), INT64_MAX));
        return absl::OkStatus();
      case v1::LoadRequest::kClose:
        reader_->Close();
        return OnRequestsEnd();
      default:
        return InvalidArgument("the message has no step that this server knows");
    }
  }

  absl::Status OnRequestsEnd() override {
    finished_ = true;
    return reader_ ? absl::OkStatus() : InvalidArgument("a load begins with `open`");
  }

 private:
  absl::Status Open(const v1::OpenLoad& open) {
    RETURN_IF_ERROR(context_.caller.Require(Right::kRead, ProjectOf(open.name())));
    RETURN_IF_ERROR(CheckpointName::Parse(open.name()).status());
    if (!open.since().empty()) RETURN_IF_ERROR(CheckpointName::Parse(open.since()).status());
    RETURN_IF_ERROR(ValidateMember(open.member()));
    ASSIGN_OR_RETURN(presence_, store_.attempts.Enter(ProjectOf(open.name()), open.member()));
    open_ = open;
    return absl::OkStatus();
  }

  // An empty page now and then keeps a short timeout from passing.
  Step Hesitate() {
    const absl::Time now = store_.clock.Steady();
    if (now - paged_at_ < kBetweenEmptyPages) return Hold();
    paged_at_ = now;
    v1::LoadResponse response;
    response.mutable_listing();
    return Encode(response);
  }

  absl::Status TryToOpen() {
    ASSIGN_OR_RETURN(const CheckpointName name, CheckpointName::Parse(open_->name()));
    ASSIGN_OR_RETURN(reader_, store_.loads.Open(name, *open_, presence_->process(), context_.wake));
    if (!reader_) return absl::OkStatus();
    const v1::OpenLoad open = *std::exchange(open_, std::nullopt);
    view_.emplace(*reader_->opened().manifest, open.member());
    name_ = name.full();
    OpenSince(open);
    if (open.resume_manifest_id() == 0) {
      name_ = reader_->opened().checkpoint.name();
      listing_.emplace(*view_, open.all_ranks(), open.shards());
    }
    return absl::OkStatus();
  }

  // Whatever keeps it from being opened only makes the load a whole one.
  void OpenSince(const v1::OpenLoad& open) {
    const absl::StatusOr<CheckpointName> name = CheckpointName::Parse(open.since());
    if (!name.ok() || name->project() != ProjectOf(name_)) return;
    absl::StatusOr<OpenedCheckpoint> opened = store_.contents.Open(*name);
    if (!opened.ok()) return;
    since_ = *std::move(opened);
    since_view_.emplace(*since_.manifest, open.member());
  }

  absl::Status Want(const v1::Wants& wants) {
    RETURN_IF_ERROR(context_.caller.Require(Right::kRead, ProjectOf(name_)));
    ASSIGN_OR_RETURN(ReadPlanPages reads, ReadPlanPages::Make(*view_, since_view_, store_.contents,
                                                              ProjectOf(name_), wants));
    reader_->Want(reads.wanted_bytes());
    reads_.emplace(std::move(reads));
    is_streamed_ = wants.streamed();
    return absl::OkStatus();
  }

  void NextListing(v1::ListingPage& page) {
    listing_->Next(&page);
    if (!page.last()) return;
    *page.mutable_checkpoint() = reader_->opened().checkpoint;
    listing_.reset();
  }

  absl::Status NextReads(v1::ReadPlanPage& page) {
    const absl::Status planned = reads_->Next(&page);
    if (reads_->lost()) {
      // Once the damage is on record, no save reuses the piece.
      ASSIGN_OR_RETURN(const PackId home, store_.catalog.HomeOf(*reads_->lost()));
      store_.inspector.InspectReported(ProjectOf(name_), home, std::nullopt).IgnoreError();
    }
    RETURN_IF_ERROR(planned);
    if (page.last()) reads_.reset();
    if (!page.last() && !is_streamed_) return absl::OkStatus();
    page.set_direct(context_.roles.direct);
    ASSIGN_OR_RETURN(const std::vector<std::string> servers, context_.roles.roster->Serving());
    page.mutable_data_servers()->Assign(servers.begin(), servers.end());
    return absl::OkStatus();
  }

  const CallContext context_;
  Store& store_;
  std::string name_;
  std::unique_ptr<Attempts::Presence> presence_;
  std::optional<v1::OpenLoad> open_;  // Until there is a reader.
  absl::Time paged_at_ = absl::InfinitePast();
  std::unique_ptr<Loads::Reader> reader_;
  std::optional<RankView> view_;
  OpenedCheckpoint since_;
  std::optional<RankView> since_view_;
  std::optional<ListingPages> listing_;
  std::optional<ReadPlanPages> reads_;
  bool is_streamed_ = false;
  bool finished_ = false;
};

}  // namespace

std::unique_ptr<Handler> MakeLoadHandler(CallContext context) {
  return std::make_unique<LoadHandler>(std::move(context));
}

}  // namespace shardkeep::server
