// The client's calls of one request. save/ and load/ have the others.
#include "shardkeep/client.h"

#include "client/rpc/convert.h"
#include "client/rpc/features.h"
#include "client/rpc/stream.h"
#include "common/names.h"
#include "common/status.h"
#include "shardkeep/v1/admin.pb.h"

namespace shardkeep {

absl::StatusOr<Client> Client::Create(const ClientOptions& options) {
  ASSIGN_OR_RETURN(std::shared_ptr<internal::Connection> connection,
                   internal::Connection::Create(options));
  return Client(std::move(connection));
}

absl::Status Client::Ping(const CallOptions& call) const {
  return internal::Ping(*connection_, call);
}

absl::StatusOr<bool> Client::Supports(std::string_view feature, const CallOptions& call) const {
  return internal::HasFeature(*connection_, feature, call);
}

absl::StatusOr<CheckpointInfo> Client::Get(std::string_view name, const CallOptions& call) const {
  RETURN_IF_ERROR(CheckpointName::Parse(name).status());
  v1::GetCheckpointRequest request;
  request.mutable_name()->assign(name);
  v1::GetCheckpointResponse reply;
  RETURN_IF_ERROR(internal::Ask(*connection_, "AdminService/GetCheckpoint", request, &reply, call));
  return internal::InfoFromProto(reply.checkpoint());
}

absl::StatusOr<std::vector<CheckpointInfo>> Client::List(std::string_view run,
                                                         const CallOptions& call) const {
  RETURN_IF_ERROR(ValidateRun(run));
  v1::ListCheckpointsRequest request;
  request.mutable_run()->assign(run);
  std::vector<CheckpointInfo> all;
  do {
    v1::ListCheckpointsResponse page;
    RETURN_IF_ERROR(
        internal::Ask(*connection_, "AdminService/ListCheckpoints", request, &page, call));
    for (const v1::Checkpoint& listed : page.checkpoints())
      all.push_back(internal::InfoFromProto(listed));
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return all;
}

absl::StatusOr<std::vector<RunInfo>> Client::ListRuns(const CallOptions& call) const {
  v1::ListRunsRequest request;
  std::vector<RunInfo> all;
  do {
    v1::ListRunsResponse page;
    RETURN_IF_ERROR(internal::Ask(*connection_, "AdminService/ListRuns", request, &page, call));
    for (const v1::Run& run : page.runs()) {
      all.push_back({run.name(), static_cast<int64_t>(run.checkpoints()),
                     internal::InfoFromProto(run.latest())});
    }
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return all;
}

absl::Status Client::Delete(std::string_view name, const CallOptions& call) const {
  RETURN_IF_ERROR(CheckpointName::ParseExact(name).status());
  v1::DeleteCheckpointRequest request;
  request.mutable_name()->assign(name);
  request.set_request_id(RandomId());
  v1::DeleteCheckpointResponse reply;
  return internal::Ask(*connection_, "AdminService/DeleteCheckpoint", request, &reply, call);
}

}  // namespace shardkeep
