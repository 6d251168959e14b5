#include "shardkeep/admin.h"

#include "client/copy/sync.h"
#include "client/rpc/convert.h"
#include "client/rpc/features.h"
#include "client/rpc/stream.h"
#include "common/features.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "shardkeep/v1/admin.pb.h"
#include "transport/convert.h"

namespace shardkeep {
namespace {

int64_t Signed(uint64_t number) { return static_cast<int64_t>(number); }

TensorStats FromProto(const v1::TensorStats& stats) {
  TensorStats out{
      .key = stats.key(), .nans = Signed(stats.nans()), .infinities = Signed(stats.infinities())};
  if (stats.has_owner()) out.owner = stats.owner();
  if (stats.has_min()) {
    out.min = stats.min();
    out.max = stats.max();
    out.mean = stats.mean();
  }
  return out;
}

Operation FromProto(const v1::Operation& operation) {
  Operation out{.id = operation.id(),
                .name = operation.name(),
                .job = operation.job(),
                .phase = static_cast<Operation::Phase>(operation.phase()),
                .world_size = static_cast<int>(operation.world_size()),
                .age = absl::Milliseconds(operation.age_ms()),
                .idle = absl::Milliseconds(operation.idle_ms()),
                .waiting_for = {operation.waiting_for().begin(), operation.waiting_for().end()}};
  for (const v1::RankProgress& rank : operation.ranks()) {
    out.ranks.push_back({static_cast<int>(rank.rank()), Signed(rank.done_bytes()),
                         Signed(rank.total_bytes()), rank.connected()});
  }
  return out;
}

// Makes one of the calls that change a checkpoint's labels or tags.
template <typename Reply>
absl::StatusOr<CheckpointInfo> Edit(internal::Connection& connection, std::string_view method,
                                    auto request, std::string_view name, const CallOptions& call) {
  RETURN_IF_ERROR(
      internal::RequireFeature(connection, kTagsFeature, "change labels or tags", call));
  request.mutable_name()->assign(name);
  request.set_request_id(RandomId());
  Reply reply;
  RETURN_IF_ERROR(internal::Ask(connection, method, request, &reply, call));
  return internal::InfoFromProto(reply.checkpoint());
}

}  // namespace

absl::StatusOr<CheckpointInfo> Admin::Copy(std::string_view source, std::string_view destination,
                                           bool overwrite, const CallOptions& call) const {
  RETURN_IF_ERROR(CheckpointName::Parse(source).status());
  RETURN_IF_ERROR(CheckpointName::ParseExact(destination).status());
  v1::CopyCheckpointRequest request;
  request.mutable_source()->assign(source);
  request.mutable_destination()->assign(destination);
  request.set_overwrite(overwrite);
  request.set_request_id(RandomId());
  v1::CopyCheckpointResponse reply;
  RETURN_IF_ERROR(
      internal::Ask(*connection_, "AdminService/CopyCheckpoint", request, &reply, call));
  return internal::InfoFromProto(reply.checkpoint());
}

absl::StatusOr<CheckpointInfo> Admin::SetPinned(std::string_view name, bool pinned,
                                                const CallOptions& call) const {
  RETURN_IF_ERROR(CheckpointName::Parse(name).status());
  v1::SetPinnedRequest request;
  request.mutable_name()->assign(name);
  request.set_pinned(pinned);
  v1::SetPinnedResponse reply;
  RETURN_IF_ERROR(internal::Ask(*connection_, "AdminService/SetPinned", request, &reply, call));
  return internal::InfoFromProto(reply.checkpoint());
}

absl::StatusOr<CheckpointInfo> Admin::Label(
    std::string_view name, const std::map<std::string, std::optional<std::string>>& labels,
    const CallOptions& call, uint64_t version) const {
  RETURN_IF_ERROR(CheckpointName::Parse(name).status());
  v1::EditLabelsRequest request;
  request.set_version(version);
  std::map<std::string, std::string> set;
  for (const auto& [label, value] : labels) {
    RETURN_IF_ERROR(ValidateLabels({{label, ""}}));
    value ? void(set[label] = *value) : request.add_remove(label);
  }
  RETURN_IF_ERROR(ValidateLabels(set));
  request.mutable_set()->insert(set.begin(), set.end());
  return Edit<v1::EditLabelsResponse>(*connection_, "AdminService/EditLabels", request, name, call);
}

absl::StatusOr<CheckpointInfo> Admin::Tag(std::string_view name, std::string_view tag,
                                          const CallOptions& call) const {
  ASSIGN_OR_RETURN(const CheckpointName parsed, CheckpointName::Parse(name));
  RETURN_IF_ERROR(parsed.Tag(tag).status());
  v1::SetTagRequest request;
  request.mutable_tag()->assign(tag);
  return Edit<v1::SetTagResponse>(*connection_, "AdminService/SetTag", request, name, call);
}

absl::StatusOr<CheckpointInfo> Admin::Untag(std::string_view tag, const CallOptions& call) const {
  RETURN_IF_ERROR(CheckpointName::ParseExact(tag).status());
  return Edit<v1::DeleteTagResponse>(*connection_, "AdminService/DeleteTag", v1::DeleteTagRequest(),
                                     tag, call);
}

absl::Status Admin::Sync(std::string_view source, const Client& to, std::string_view destination,
                         const SyncOptions& options) const {
  // An older one would not record where its copies came from, and so could not be resumed.
  RETURN_IF_ERROR(internal::RequireFeature(
      *to.connection_, kTagsFeature, fmt::format("sync to {}", to.connection_->options().address),
      options.call));
  return internal::Sync(Client(connection_), source, to, destination, options);
}

absl::StatusOr<RetentionResult> Admin::SetRetention(std::string_view run,
                                                    const Retention& retention, bool dry_run,
                                                    const CallOptions& call) const {
  RETURN_IF_ERROR(ValidateRun(run));
  if (retention.keep_last < 0 || retention.keep_every_steps < 0 || retention.keep_best < 0 ||
      retention.keep_within < absl::ZeroDuration()) {
    return InvalidArgument("a retention rule cannot be negative");
  }
  if (retention.keep_unscored) {
    RETURN_IF_ERROR(
        internal::RequireFeature(*connection_, kTagsFeature, "keep the unscored", call));
  }
  v1::SetRetentionRequest request;
  request.mutable_run()->assign(run);
  request.set_dry_run(dry_run);
  v1::Retention& rules = *request.mutable_retention();
  rules.set_keep_last(retention.keep_last);
  rules.set_keep_every_steps(retention.keep_every_steps);
  rules.set_keep_best(retention.keep_best);
  rules.set_best_label(retention.best_label);
  rules.set_best_is_highest(retention.best_is_highest);
  rules.set_keep_unscored(retention.keep_unscored);
  rules.set_keep_within_seconds(
      absl::ToInt64Seconds(absl::Ceil(retention.keep_within, absl::Seconds(1))));
  v1::SetRetentionResponse reply;
  RETURN_IF_ERROR(internal::Ask(*connection_, "AdminService/SetRetention", request, &reply, call));
  return RetentionResult{{reply.deleted_names().begin(), reply.deleted_names().end()},
                         Signed(reply.deleted()),
                         Signed(reply.deleted_bytes()),
                         Signed(reply.kept())};
}

absl::StatusOr<Retention> Admin::GetRetention(std::string_view run, const CallOptions& call) const {
  RETURN_IF_ERROR(ValidateRun(run));
  v1::GetRetentionRequest request;
  request.mutable_run()->assign(run);
  v1::GetRetentionResponse reply;
  RETURN_IF_ERROR(internal::Ask(*connection_, "AdminService/GetRetention", request, &reply, call));
  return shardkeep::FromProto(reply.retention());
}

absl::StatusOr<CollectResult> Admin::Collect(bool dry_run, const CallOptions& call) const {
  v1::CollectRequest request;
  request.set_dry_run(dry_run);
  v1::CollectResponse reply;
  RETURN_IF_ERROR(internal::Ask(*connection_, "AdminService/Collect", request, &reply, call,
                                [&](internal::CallMonitor&) { return !reply.last(); }));
  return CollectResult{Signed(reply.freed_bytes()), Signed(reply.deleted_packs()),
                       Signed(reply.moved_bytes()), absl::Milliseconds(reply.wait_ms())};
}

absl::StatusOr<VerifyResult> Admin::Verify(std::string_view scope, const CallOptions& call) const {
  if (!scope.empty()) RETURN_IF_ERROR(ValidateRun(scope));
  v1::VerifyRequest request;
  request.mutable_scope()->assign(scope);
  v1::VerifyResponse reply;
  VerifyResult result;
  const auto take = [&](internal::CallMonitor& monitor) {
    monitor.Progress(Signed(reply.verified_bytes()) - result.verified_bytes);
    result.checkpoints = Signed(reply.checkpoints());
    result.verified_bytes = Signed(reply.verified_bytes());
    for (const v1::Damage& damage : reply.damage()) {
      result.damage.push_back({damage.name(),
                               {damage.keys().begin(), damage.keys().end()},
                               Signed(damage.key_count()),
                               damage.problem()});
    }
    return !reply.last();
  };
  RETURN_IF_ERROR(internal::Ask(*connection_, "AdminService/Verify", request, &reply, call, take,
                                [&] { result.damage.clear(); }));
  return result;
}

absl::StatusOr<std::vector<TensorStats>> Admin::Stats(std::string_view name,
                                                      std::span<const std::string> keys,
                                                      const CallOptions& call) const {
  RETURN_IF_ERROR(CheckpointName::Parse(name).status());
  std::vector<TensorStats> all;
  do {
    v1::GetTensorStatsRequest request;
    request.mutable_name()->assign(name);
    for (int64_t bytes = 0; !keys.empty() && bytes < kPageBytes; keys = keys.subspan(1)) {
      request.add_keys(keys.front());
      bytes += std::ssize(keys.front()) + 4;
    }
    v1::GetTensorStatsResponse reply;
    const auto take = [&](internal::CallMonitor&) {
      for (const v1::TensorStats& stats : reply.tensors()) all.push_back(FromProto(stats));
      return !reply.last();
    };
    RETURN_IF_ERROR(internal::Ask(*connection_, "AdminService/GetTensorStats", request, &reply,
                                  call, take, [&, before = all.size()] { all.resize(before); }));
  } while (!keys.empty());
  return all;
}

absl::StatusOr<ServerStatus> Admin::Status(const CallOptions& call) const {
  v1::GetStatusResponse reply;
  std::vector<Operation> operations;
  const auto take = [&](internal::CallMonitor&) {
    if (reply.has_operation()) operations.push_back(FromProto(reply.operation()));
    return !reply.has_server();
  };
  RETURN_IF_ERROR(internal::Ask(*connection_, "AdminService/GetStatus", v1::GetStatusRequest(),
                                &reply, call, take, [&] { operations.clear(); }));
  const v1::ServerStatus& server = reply.server();
  return ServerStatus{.version = server.version(),
                      .start_time = absl::FromUnixMicros(server.start_time_us()),
                      .read_only_reason = server.read_only_reason(),
                      .capacity_bytes = Signed(server.capacity_bytes()),
                      .free_bytes = Signed(server.free_bytes()),
                      .checkpoints = Signed(server.checkpoints()),
                      .logical_bytes = Signed(server.logical_bytes()),
                      .reused_bytes = Signed(server.reused_bytes()),
                      .pack_bytes = Signed(server.pack_bytes()),
                      .damaged_pieces = Signed(server.damaged_pieces()),
                      .operations = std::move(operations),
                      .data_servers = {server.data_servers().begin(), server.data_servers().end()},
                      .open_descriptors = Signed(server.open_descriptors()),
                      .descriptor_limit = Signed(server.descriptor_limit()),
                      .refused_connections = Signed(server.refused_connections())};
}

absl::Status Admin::Abort(uint64_t operation_id, const CallOptions& call) const {
  v1::AbortRequest request;
  request.set_id(operation_id);
  v1::AbortResponse reply;
  return internal::Ask(*connection_, "AdminService/Abort", request, &reply, call);
}

}  // namespace shardkeep
