// A rank's conversation with the server about one open checkpoint. download.cc moves the bytes.
#include <google/protobuf/arena.h>

#include <algorithm>

#include "client/load/download.h"
#include "client/load/listing.h"
#include "client/rpc/identity.h"
#include "client/rpc/progress_reporter.h"
#include "client/rpc/retrier.h"
#include "client/rpc/stream.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"
#include "common/tiling.h"
#include "common/validate.h"
#include "shardkeep/v1/planning.pb.h"
#include "transport/convert.h"

namespace shardkeep::internal {
namespace {

constexpr std::string_view kMethod = "PlanningService/Load";
// Even with the most dimensions, this many fit in one message.
constexpr size_t kWantsPerBatch = 4096;

absl::Status BadPlan(const LoadTarget& target) {
  return Error(absl::StatusCode::kInternal, "the server's plan does not fill {} exactly",
               Quote(target.key));
}

// No target may be left partly unfilled, whatever the server says.
absl::Status CheckCoverage(std::span<const LoadTarget> targets,
                           std::span<const PlannedRead> reads) {
  std::vector<const Box*> regions;
  for (const LoadTarget& target : targets) {
    regions.clear();
    for (; !reads.empty() && reads.front().target == &target; reads = reads.subspan(1)) {
      regions.push_back(&reads.front().region);
    }
    if (regions.size() == 1 && regions[0]->sizes == target.box.sizes) continue;
    if (regions.empty() && target.box.empty()) continue;
    std::ranges::sort(regions, [](const Box* a, const Box* b) { return TileOrder(*a, *b); });
    ASSIGN_OR_RETURN(const auto fault, FindTilingFault(target.box.sizes, regions));
    if (fault) return BadPlan(target);
  }
  return reads.empty() ? absl::OkStatus() : BadPlan(*reads.front().target);
}

class OpenCheckpoint final : public Checkpoint {
 public:
  OpenCheckpoint(std::shared_ptr<Connection> connection, v1::LoadRequest open, const Member& member)
      : connection_(std::move(connection)), open_(std::move(open)), listing_(member) {}

  ~OpenCheckpoint() override {
    v1::LoadRequest request;
    request.set_close(true);
    if (session_) session_->Farewell(request);
  }

  absl::Status List(const OpenOptions& options) {
    CallMonitor monitor(*connection_, options.call);
    RETURN_IF_ERROR(InSession(monitor, [&] {
      listing_ = Listing(options.member);
      for (v1::LoadResponse reply; !reply.listing().last(); monitor.Alive()) {
        RETURN_IF_ERROR(session_->Receive(&reply, monitor.tick()));
        RETURN_IF_ERROR(listing_.Add(reply.listing()));
      }
      return absl::OkStatus();
    }));
    open_.mutable_open()->set_resume_manifest_id(listing_.manifest_id());
    open_.mutable_open()->set_name(info().name);
    return absl::OkStatus();
  }

  const CheckpointInfo& info() const override { return listing_.info(); }
  std::span<const StoredEntry> entries() const override { return listing_.entries(); }

  absl::StatusOr<LoadResult> Load(std::span<const LoadTarget> targets,
                                  const CallOptions& call) override {
    ASSIGN_OR_RETURN(const std::vector<uint32_t> ids, listing_.Match(targets));
    CallMonitor monitor(*connection_, call, PartyOf(open_.open().member(), "load"));
    Download download(info().name, monitor);
    RETURN_IF_ERROR(InSession(monitor, [&] {
      google::protobuf::Arena arena;
      std::vector<PlannedRead> reads;
      for (size_t first = 0; first < targets.size(); first += kWantsPerBatch) {
        const size_t count = std::min(kWantsPerBatch, targets.size() - first);
        RETURN_IF_ERROR(Plan(targets.subspan(first, count), std::span(ids).subspan(first), monitor,
                             arena, reads));
      }
      RETURN_IF_ERROR(CheckCoverage(targets, reads));
      ProgressReporter<v1::LoadRequest> reporter(*session_, monitor);
      return download.Fetch(reads, data_servers_, [&] { return reporter(); });
    }));
    return LoadResult{download.received_bytes()};
  }

 private:
  // Retries `use`, opening a session whenever there is none. A failure ends the session, which may
  // have replies outstanding, but the server keeps the lease for a while.
  absl::Status InSession(CallMonitor& monitor, absl::FunctionRef<absl::Status()> use) {
    return Retrier(monitor).Run([&] {
      absl::Status status;
      if (!session_) {
        session_.emplace(monitor, Purpose::kControl, kMethod);
        status = session_->Send(Encode(open_), monitor.tick());
      }
      session_->ReportTo(&monitor);
      if (status.ok()) status = use();
      session_->ReportTo(nullptr);
      if (!status.ok()) session_.reset();
      return status;
    });
  }

  absl::Status Plan(std::span<const LoadTarget> targets, std::span<const uint32_t> ids,
                    CallMonitor& monitor, google::protobuf::Arena& arena,
                    std::vector<PlannedRead>& reads) {
    auto& request = *google::protobuf::Arena::CreateMessage<v1::LoadRequest>(&arena);
    for (size_t i = 0; i < targets.size(); ++i) {
      v1::Want& want = *request.mutable_wants()->add_wants();
      want.set_entry_id(ids[i]);
      ToProto(targets[i].box, want.mutable_box());
    }
    RETURN_IF_ERROR(session_->Send(Encode(request), monitor.tick()));
    for (bool last = false; !last; monitor.Alive()) {
      auto& reply = *google::protobuf::Arena::CreateMessage<v1::LoadResponse>(&arena);
      RETURN_IF_ERROR(session_->Receive(&reply, monitor.tick()));
      for (v1::PlannedRead& planned : *reply.mutable_plan()->mutable_reads()) {
        if (planned.want() >= targets.size()) return BadPlan(targets.front());
        const LoadTarget& target = targets[planned.want()];
        const Box box = FromProto(planned.box());
        if (!ValidateBox(box, target.shape).ok() || box.empty() || !target.box.Contains(box)) {
          return BadPlan(target);
        }
        reads.push_back({&target, box.RelativeTo(target.box), planned.mutable_read()});
        if (reads.back().LengthBytes() > kPieceBytes) return BadPlan(target);
      }
      last = reply.plan().last();
      data_servers_.assign(reply.plan().data_servers().begin(), reply.plan().data_servers().end());
    }
    return absl::OkStatus();
  }

  const std::shared_ptr<Connection> connection_;
  v1::LoadRequest open_;
  Listing listing_;
  std::optional<Stream> session_;
  std::vector<std::string> data_servers_;  // From the latest plan.
};

}  // namespace
}  // namespace shardkeep::internal

namespace shardkeep {

absl::StatusOr<std::unique_ptr<Checkpoint>> Client::Open(std::string_view name,
                                                         const OpenOptions& options) const {
  RETURN_IF_ERROR(CheckpointName::Parse(name).status());
  v1::LoadRequest request;
  v1::OpenLoad& open = *request.mutable_open();
  RETURN_IF_ERROR(internal::Identify(options.member, "load", name, open.mutable_member()));
  open.mutable_name()->assign(name);
  open.set_all_ranks(options.all_ranks);
  open.set_shards(options.shards);
  auto checkpoint =
      std::make_unique<internal::OpenCheckpoint>(connection_, std::move(request), options.member);
  RETURN_IF_ERROR(checkpoint->List(options));
  return checkpoint;
}

}  // namespace shardkeep
