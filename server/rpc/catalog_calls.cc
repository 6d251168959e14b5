// The methods of AdminService that read or change names.
#include "common/features.h"
#include "server/base/version.h"
#include "server/rpc/methods.h"
#include "server/rpc/simple_calls.h"
#include "server/store/store.h"
#include "shardkeep/v1/admin.pb.h"

namespace shardkeep::server {
namespace {

constexpr uint32_t kMaxPageItems = 1000;

// Says when a page is full, by count or by size.
class PageRoom {
 public:
  explicit PageRoom(uint32_t asked)
      : items_(asked == 0 ? kMaxPageItems : std::min(asked, kMaxPageItems)) {}

  bool full() const { return items_ == 0 || bytes_ >= kPageBytes; }
  void Take(const google::protobuf::MessageLite& item) {
    --items_;
    bytes_ += item.ByteSizeLong();
  }

 private:
  uint32_t items_;
  size_t bytes_ = 0;
};

absl::Status RequireOnRun(const CallContext& call, Right right, const std::string& run) {
  RETURN_IF_ERROR(call.caller.Require(right, ProjectOf(run)));
  return ValidateRun(run);
}

absl::Status Ping(const CallContext&, const v1::PingRequest&, v1::PingResponse& response) {
  response.set_version(Version());
  for (const std::string_view feature : kFeatures) response.add_features()->assign(feature);
  return absl::OkStatus();
}

absl::Status GetCheckpoint(const CallContext& call, const v1::GetCheckpointRequest& request,
                           v1::GetCheckpointResponse& response) {
  RETURN_IF_ERROR(call.caller.Require(Right::kRead, ProjectOf(request.name())));
  ASSIGN_OR_RETURN(const CheckpointName name, CheckpointName::Parse(request.name()));
  ASSIGN_OR_RETURN(*response.mutable_checkpoint(), call.store().catalog.Get(name));
  return absl::OkStatus();
}

absl::Status ListCheckpoints(const CallContext& call, const v1::ListCheckpointsRequest& request,
                             v1::ListCheckpointsResponse& response) {
  RETURN_IF_ERROR(RequireOnRun(call, Right::kRead, request.run()));
  const std::string& token = request.page_token();
  if (!token.empty() && token.size() != 8) return InvalidArgument("the page token is not ours");
  PageRoom room(request.page_size());
  return call.store().catalog.ForEachInRun(
      request.run(), token.empty() ? 0 : FromBigEndian(token), [&](const v1::Checkpoint& found) {
        if (room.full()) {
          response.set_next_page_token(BigEndian(found.version()));
          return false;
        }
        room.Take(*response.add_checkpoints() = found);
        return true;
      });
}

// The token is a run's name, so it is only ever one that the caller may read.
absl::Status ListRuns(const CallContext& call, const v1::ListRunsRequest& request,
                      v1::ListRunsResponse& response) {
  const Catalog& catalog = call.store().catalog;
  PageRoom room(request.page_size());
  absl::Status failure;
  RETURN_IF_ERROR(catalog.ForEachRun(request.page_token(), [&](std::string_view name, uint64_t n) {
    if (!call.caller.MayRead(ProjectOf(name))) return true;
    if (room.full()) {
      response.set_next_page_token(std::string(name));
      return false;
    }
    const Catalog::Maybe<v1::Checkpoint> latest = catalog.Latest(name);
    failure = latest.status();
    if (!latest.ok() || !*latest) return latest.ok();
    v1::Run& run = *response.add_runs();
    run.set_name(std::string(name));
    run.set_checkpoints(n);
    *run.mutable_latest() = **latest;
    room.Take(run);
    return true;
  }));
  return failure;
}

absl::Status DeleteCheckpoint(const CallContext& call, const v1::DeleteCheckpointRequest& request,
                              v1::DeleteCheckpointResponse&) {
  RETURN_IF_ERROR(call.caller.Require(Right::kWrite, ProjectOf(request.name())));
  ASSIGN_OR_RETURN(const CheckpointName name, CheckpointName::ParseExact(request.name()));
  return call.store().checkpoints.Delete(name, request.request_id());
}

absl::Status CopyCheckpoint(const CallContext& call, const v1::CopyCheckpointRequest& request,
                            v1::CopyCheckpointResponse& response) {
  RETURN_IF_ERROR(call.caller.Require(Right::kRead, ProjectOf(request.source())));
  RETURN_IF_ERROR(call.caller.Require(Right::kWrite, ProjectOf(request.destination())));
  ASSIGN_OR_RETURN(const CheckpointName source, CheckpointName::Parse(request.source()));
  ASSIGN_OR_RETURN(const CheckpointName copy, CheckpointName::ParseExact(request.destination()));
  ASSIGN_OR_RETURN(
      *response.mutable_checkpoint(),
      call.store().checkpoints.Copy(source, copy, request.overwrite(), request.request_id()));
  return absl::OkStatus();
}

// Unpinning takes more, so that a pin protects a checkpoint from the trainers too.
absl::Status SetPinned(const CallContext& call, const v1::SetPinnedRequest& request,
                       v1::SetPinnedResponse& response) {
  RETURN_IF_ERROR(call.caller.Require(request.pinned() ? Right::kWrite : Right::kAdmin,
                                      ProjectOf(request.name())));
  ASSIGN_OR_RETURN(const CheckpointName name, CheckpointName::Parse(request.name()));
  ASSIGN_OR_RETURN(*response.mutable_checkpoint(),
                   call.store().checkpoints.SetPinned(name, request.pinned()));
  return absl::OkStatus();
}

absl::Status EditLabels(const CallContext& call, const v1::EditLabelsRequest& request,
                        v1::EditLabelsResponse& response) {
  RETURN_IF_ERROR(call.caller.Require(Right::kWrite, ProjectOf(request.name())));
  ASSIGN_OR_RETURN(const CheckpointName name, CheckpointName::Parse(request.name()));
  const std::vector<std::string> remove(request.remove().begin(), request.remove().end());
  ASSIGN_OR_RETURN(
      *response.mutable_checkpoint(),
      call.store().checkpoints.EditLabels(name, {request.set().begin(), request.set().end()},
                                          remove, request.version(), request.request_id()));
  return absl::OkStatus();
}

absl::Status SetTag(const CallContext& call, const v1::SetTagRequest& request,
                    v1::SetTagResponse& response) {
  RETURN_IF_ERROR(call.caller.Require(Right::kWrite, ProjectOf(request.name())));
  ASSIGN_OR_RETURN(const CheckpointName name, CheckpointName::Parse(request.name()));
  ASSIGN_OR_RETURN(*response.mutable_checkpoint(),
                   call.store().checkpoints.SetTag(name, request.tag(), request.request_id()));
  return absl::OkStatus();
}

absl::Status DeleteTag(const CallContext& call, const v1::DeleteTagRequest& request,
                       v1::DeleteTagResponse& response) {
  RETURN_IF_ERROR(call.caller.Require(Right::kWrite, ProjectOf(request.name())));
  ASSIGN_OR_RETURN(const CheckpointName tag, CheckpointName::ParseExact(request.name()));
  ASSIGN_OR_RETURN(*response.mutable_checkpoint(),
                   call.store().checkpoints.DeleteTag(tag, request.request_id()));
  return absl::OkStatus();
}

absl::Status SetRetention(const CallContext& call, const v1::SetRetentionRequest& request,
                          v1::SetRetentionResponse& response) {
  RETURN_IF_ERROR(RequireOnRun(call, Right::kAdmin, request.run()));
  ASSIGN_OR_RETURN(
      const RetentionOutcome outcome,
      call.store().checkpoints.SetRetention(request.run(), request.retention(), request.dry_run()));
  for (const v1::Checkpoint& deleted : outcome.deleted) {
    if (response.deleted() < kMaxPageItems) response.add_deleted_names(deleted.name());
    response.set_deleted(response.deleted() + 1);
    response.set_deleted_bytes(response.deleted_bytes() + deleted.logical_bytes());
  }
  response.set_kept(outcome.kept);
  return absl::OkStatus();
}

absl::Status GetRetention(const CallContext& call, const v1::GetRetentionRequest& request,
                          v1::GetRetentionResponse& response) {
  RETURN_IF_ERROR(RequireOnRun(call, Right::kRead, request.run()));
  ASSIGN_OR_RETURN(*response.mutable_retention(), call.store().catalog.RetentionOf(request.run()));
  return absl::OkStatus();
}

}  // namespace

Methods CatalogMethods() {
  return {{"Ping", Unary(Ping, Traffic::kHeartbeat)},
          {"GetCheckpoint", Unary(GetCheckpoint, Traffic::kQuery)},
          {"ListCheckpoints", Unary(ListCheckpoints, Traffic::kQuery)},
          {"ListRuns", Unary(ListRuns, Traffic::kQuery)},
          {"DeleteCheckpoint", Unary(DeleteCheckpoint)},
          {"CopyCheckpoint", Unary(CopyCheckpoint)},
          {"SetPinned", Unary(SetPinned)},
          {"EditLabels", Unary(EditLabels)},
          {"SetTag", Unary(SetTag)},
          {"DeleteTag", Unary(DeleteTag)},
          {"SetRetention", Unary(SetRetention)},
          {"GetRetention", Unary(GetRetention, Traffic::kQuery)}};
}

}  // namespace shardkeep::server
