// ClusterService: what data servers ask of the catalog.
#include "server/cluster/roster.h"
#include "server/rpc/methods.h"
#include "server/rpc/simple_calls.h"
#include "server/store/store.h"
#include "shardkeep/v1/cluster.pb.h"

namespace shardkeep::server {
namespace {

// Trainers will send it their tokens and their tensors, whatever their project.
absl::Status Register(const CallContext& call, const v1::RegisterRequest& request,
                      v1::RegisterResponse& response) {
  RETURN_IF_ERROR(call.caller.Require(Right::kAdmin, kEveryProject));
  RETURN_IF_ERROR(call.roles.roster->Register(request));
  const auto serving = call.roles.roster->Serving();
  if (serving.ok()) response.mutable_data_servers()->Assign(serving->begin(), serving->end());
  return absl::OkStatus();
}

absl::Status ReportDamage(const CallContext& call, const v1::ReportDamageRequest& request,
                          v1::ReportDamageResponse&) {
  RETURN_IF_ERROR(call.caller.Require(Right::kAdmin, kEveryProject));
  ASSIGN_OR_RETURN(const PackId pack, PackId::Decode(request.pack_id()));
  std::optional<int64_t> offset_bytes;
  if (request.has_offset_bytes()) offset_bytes = request.offset_bytes();
  return call.store().inspector.InspectReported(request.project(), pack, offset_bytes);
}

}  // namespace

Methods ClusterMethods() {
  // Heartbeats must not queue behind a thousand ranks' reports.
  return {{"Register", Unary(Register, Traffic::kHeartbeat)},
          {"ReportDamage", Unary(ReportDamage)}};
}

}  // namespace shardkeep::server
