#include "client/rpc/features.h"

#include "client/rpc/stream.h"
#include "common/status.h"
#include "common/text.h"
#include "shardkeep/v1/admin.pb.h"

namespace shardkeep::internal {

absl::Status Ping(Connection& connection, const CallOptions& call) {
  v1::PingResponse reply;
  RETURN_IF_ERROR(Ask(connection, "AdminService/Ping", v1::PingRequest(), &reply, call));
  connection.NoteFeatures({reply.features().begin(), reply.features().end()});
  return absl::OkStatus();
}

absl::StatusOr<bool> HasFeature(Connection& connection, std::string_view feature,
                                const CallOptions& call) {
  if (!connection.IsKnownToHave(feature)) RETURN_IF_ERROR(Ping(connection, call));
  return connection.IsKnownToHave(feature);
}

absl::Status RequireFeature(Connection& connection, std::string_view feature,
                            std::string_view purpose, const CallOptions& call) {
  ASSIGN_OR_RETURN(const bool has_it, HasFeature(connection, feature, call));
  if (has_it) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition,
               "cannot {}, because the server lacks the feature {}; upgrade the server", purpose,
               Quote(feature));
}

}  // namespace shardkeep::internal
