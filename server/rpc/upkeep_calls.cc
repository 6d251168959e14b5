// The methods of AdminService that look at the data, the space and the open operations.
#include "common/descriptors.h"
#include "server/base/version.h"
#include "server/cluster/roster.h"
#include "server/rpc/methods.h"
#include "server/rpc/simple_calls.h"
#include "server/store/store.h"
#include "server/store/verify.h"
#include "server/upkeep/tensor_stats.h"
#include "shardkeep/v1/admin.pb.h"

namespace shardkeep::server {
namespace {

absl::Status Collect(const CallContext& call, const v1::CollectRequest& request, Replies& replies) {
  RETURN_IF_ERROR(call.caller.Require(Right::kAdmin, kEveryProject));
  v1::CollectResponse response;
  ASSIGN_OR_RETURN(
      const Collection done,
      call.store().collector->Collect(Collector::Reach::kEverything, request.dry_run(),
                                      [&](int64_t) { return replies.KeepAlive(response); }));
  response.set_last(true);
  response.set_freed_bytes(std::max<int64_t>(done.freed_bytes, 0));
  response.set_deleted_packs(done.deleted_packs);
  response.set_moved_bytes(done.moved_bytes);
  response.set_wait_ms(absl::ToInt64Milliseconds(absl::Ceil(done.wait, absl::Milliseconds(1))));
  return replies.Send(response);
}

absl::StatusOr<std::vector<v1::Checkpoint>> InScope(const CallContext& call,
                                                    const std::string& scope) {
  const Catalog& catalog = call.store().catalog;
  std::vector<v1::Checkpoint> found;
  const auto add = [&](const v1::Checkpoint& checkpoint) {
    if (call.caller.MayRead(ProjectOf(checkpoint.name()))) found.push_back(checkpoint);
    return true;
  };
  if (scope.empty()) {
    RETURN_IF_ERROR(catalog.ForEachCheckpoint("", add));
    return found;
  }
  RETURN_IF_ERROR(call.caller.Require(Right::kRead, ProjectOf(scope)));
  RETURN_IF_ERROR(ValidateRun(scope));
  if (const absl::StatusOr<CheckpointName> name = CheckpointName::Parse(scope); name.ok()) {
    ASSIGN_OR_RETURN(const std::optional<v1::Checkpoint> checkpoint, catalog.Find(*name));
    if (checkpoint) return std::vector{*checkpoint};
  }
  RETURN_IF_ERROR(catalog.ForEachInRun(scope, 0, add));
  if (found.empty()) return NotFound("there is no checkpoint or run named {}", scope);
  return found;
}

absl::Status Verify(const CallContext& call, const v1::VerifyRequest& request, Replies& replies) {
  ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> scope, InScope(call, request.scope()));
  v1::VerifyResponse response;
  response.set_checkpoints(scope.size());
  ASSIGN_OR_RETURN(const std::vector<v1::Damage> found,
                   FindDamage(call.store(), scope, [&](int64_t bytes) {
                     response.set_verified_bytes(response.verified_bytes() + bytes);
                     return replies.KeepAlive(response);
                   }));
  for (const v1::Damage& damage : found) {
    *response.add_damage() = damage;
    RETURN_IF_ERROR(replies.Send(response));
    response.clear_damage();
  }
  response.set_last(true);
  return replies.Send(response);
}

absl::Status GetTensorStats(const CallContext& call, const v1::GetTensorStatsRequest& request,
                            Replies& replies) {
  constexpr int kTensorsPerMessage = 200;
  RETURN_IF_ERROR(call.caller.Require(Right::kRead, ProjectOf(request.name())));
  ASSIGN_OR_RETURN(const CheckpointName name, CheckpointName::Parse(request.name()));
  ASSIGN_OR_RETURN(const OpenedCheckpoint opened, call.store().contents.Open(name));
  const std::set<std::string_view> keys(request.keys().begin(), request.keys().end());
  const std::vector<LayoutEntry>& entries = opened.manifest->layout().entries();
  const Pace pace = [&](int64_t) { return replies.KeepAlive(v1::GetTensorStatsResponse()); };
  PieceFinder finder(call.store().contents.packs(), name.project());
  v1::GetTensorStatsResponse response;
  for (uint32_t id = 0; id < entries.size(); ++id) {
    const Entry& entry = entries[id].entry;
    if (entry.kind != EntryKind::kTensor || !(keys.empty() || keys.contains(entry.key))) continue;
    if (entries[id].is_uneven() && !opened.manifest->layout().IsFirstOfKey(id)) continue;
    absl::StatusOr<v1::TensorStats> stats = Summarise(*opened.manifest, id, finder, pace);
    if (!stats.ok()) return Annotate(stats.status(), opened.checkpoint.name());
    *response.add_tensors() = *std::move(stats);
    if (response.tensors_size() < kTensorsPerMessage) continue;
    RETURN_IF_ERROR(replies.Send(response));
    response.Clear();
  }
  response.set_last(true);
  return replies.Send(response);
}

absl::StatusOr<v1::ServerStatus> DescribeServer(const CallContext& call) {
  Store& store = call.store();
  v1::ServerStatus server;
  server.set_version(Version());
  server.set_start_time_us(absl::ToUnixMicros(store.start_time));
  server.set_read_only_reason(std::string(Message(store.ledger.Health())));
  for (std::string& address : call.roles.roster->Registered())
    server.add_data_servers(std::move(address));
  server.set_open_descriptors(CountOpenDescriptors());
  server.set_descriptor_limit(DescriptorLimit());
  server.set_refused_connections(*call.roles.refused_connections);
  if (!call.caller.MayRead(kEveryProject)) return server;
  ASSIGN_OR_RETURN(const Space space, store.blobs->GetSpace());
  ASSIGN_OR_RETURN(const v1::AppliedRow totals, store.catalog.Applied());
  server.set_capacity_bytes(space.capacity_bytes);
  server.set_free_bytes(space.free_bytes);
  server.set_checkpoints(totals.checkpoints());
  server.set_logical_bytes(totals.logical_bytes());
  server.set_reused_bytes(totals.logical_bytes() - totals.stored_bytes());
  server.set_pack_bytes(totals.pack_bytes());
  server.set_damaged_pieces(totals.damaged_pieces());
  return server;
}

// Those that the caller may not read are as good as absent.
std::vector<v1::Operation> Operations(const CallContext& call) {
  std::vector<v1::Operation> all = call.store().loads.Describe();
  for (const auto& save : call.store().saves.Open()) save->Describe(&all.emplace_back());
  std::erase_if(all, [&](const auto& it) { return !call.caller.MayRead(ProjectOf(it.name())); });
  std::ranges::sort(all, std::greater(), &v1::Operation::age_ms);
  return all;
}

absl::Status GetStatus(const CallContext& call, const v1::GetStatusRequest&, Replies& replies) {
  v1::GetStatusResponse response;
  for (v1::Operation& operation : Operations(call)) {
    *response.mutable_operation() = std::move(operation);
    RETURN_IF_ERROR(replies.Send(response));
  }
  ASSIGN_OR_RETURN(*response.mutable_server(), DescribeServer(call));
  return replies.Send(response);
}

absl::Status Abort(const CallContext& call, const v1::AbortRequest& request, v1::AbortResponse&) {
  const std::vector<v1::Operation> all = Operations(call);
  const auto found = std::ranges::find(all, request.id(), &v1::Operation::id);
  if (found != all.end()) {
    RETURN_IF_ERROR(call.caller.Require(Right::kAdmin, ProjectOf(found->name())));
    if (call.store().loads.Abort(request.id())) return absl::OkStatus();
    for (const auto& save : call.store().saves.Open()) {
      if (save->terms().id != SaveId{request.id()}) continue;
      if (save->Abort(absl::AbortedError("an operator aborted this save"))) return absl::OkStatus();
      return Error(absl::StatusCode::kFailedPrecondition, "{} is already committing",
                   found->name());
    }
  }
  return NotFound("no open save or load has the id {:016x}", request.id());
}

}  // namespace

Methods UpkeepMethods() {
  return {{"Collect", Streaming(Traffic::kLongWork, Collect)},
          {"Verify", Streaming(Traffic::kLongWork, Verify)},
          {"GetTensorStats", Streaming(Traffic::kLongWork, GetTensorStats)},
          {"GetStatus", Streaming(Traffic::kQuery, GetStatus)},
          {"Abort", Unary(Abort, Traffic::kQuery)}};
}

}  // namespace shardkeep::server
