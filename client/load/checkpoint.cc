// A rank's conversation with the server about one open checkpoint. download.cc moves the bytes.
#include "client/load/download.h"
#include "client/load/listing.h"
#include "client/rpc/features.h"
#include "client/rpc/identity.h"
#include "client/rpc/progress_reporter.h"
#include "client/rpc/session.h"
#include "common/features.h"
#include "common/names.h"
#include "common/status.h"
#include "shardkeep/v1/planning.pb.h"

namespace shardkeep::internal {
namespace {

class OpenCheckpoint final : public Checkpoint {
 public:
  OpenCheckpoint(std::shared_ptr<Connection> connection, v1::LoadRequest open, const Member& member)
      : connection_(std::move(connection)), open_(std::move(open)), listing_(member) {}

  ~OpenCheckpoint() override {
    v1::LoadRequest request;
    request.set_close(true);
    session_.Farewell(request);
  }

  absl::Status List(const OpenOptions& options) {
    CallMonitor monitor(*connection_, options.call);
    RETURN_IF_ERROR(InSession(monitor, [&](Stream& stream) {
      listing_ = Listing(options.member);
      for (v1::LoadResponse reply; !reply.listing().last(); monitor.Alive()) {
        RETURN_IF_ERROR(stream.Receive(&reply, monitor.tick()));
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
    RETURN_IF_ERROR(InSession(monitor, [&](Stream& stream) {
      ReadPlan plan(stream, monitor, targets, ids, !open_.open().since().empty());
      ProgressReporter<v1::LoadRequest> reporter(stream, monitor);
      return download.Fetch(plan, [&] { return reporter(); });
    }));
    return LoadResult{download.received_bytes()};
  }

 private:
  // After a failure, the server keeps the lease for a while.
  absl::Status InSession(CallMonitor& monitor, absl::FunctionRef<absl::Status(Stream&)> use) {
    return session_.Run(
        monitor, [&](Stream& it) { return it.Send(Encode(open_), monitor.tick()); }, use);
  }

  const std::shared_ptr<Connection> connection_;
  v1::LoadRequest open_;
  Listing listing_;
  Session session_{"PlanningService/Load"};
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
  if (!options.since.empty()) {
    RETURN_IF_ERROR(Annotate(CheckpointName::Parse(options.since).status(), "since"));
    RETURN_IF_ERROR(
        internal::RequireFeature(*connection_, kDeltasFeature, "receive deltas", options.call));
    open.set_since(options.since);
  }
  auto checkpoint =
      std::make_unique<internal::OpenCheckpoint>(connection_, std::move(request), options.member);
  RETURN_IF_ERROR(checkpoint->List(options));
  return checkpoint;
}

}  // namespace shardkeep
