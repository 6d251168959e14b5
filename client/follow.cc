// Following a run. The follower's place is a version, so the server remembers nothing about it.
#include <algorithm>

#include "client/rpc/convert.h"
#include "client/rpc/features.h"
#include "client/rpc/stream.h"
#include "common/features.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "shardkeep/client.h"
#include "shardkeep/v1/admin.pb.h"

namespace shardkeep {
namespace {

// The version that a follower has seen, if it is to begin at the run's latest.
absl::StatusOr<uint64_t> BeforeLatest(const Client& client, std::string_view run,
                                      const CallOptions& call) {
  const absl::StatusOr<CheckpointInfo> latest = client.Get(fmt::format("{}/latest", run), call);
  if (latest.ok()) return latest->version - 1;
  if (!absl::IsNotFound(latest.status())) return latest.status();
  // Waiting for a run of that name would be waiting for ever.
  const bool may_be_checkpoint = CheckpointName::Parse(run).ok();
  if (may_be_checkpoint && (LeafOf(run) == "latest" || client.Get(run, call).ok())) {
    return InvalidArgument("{} names a checkpoint; follow its run, {}", run, RunOf(run));
  }
  return 0;
}

absl::StatusOr<uint64_t> PlaceOf(const Client& client, std::string_view run, std::string_view after,
                                 const CallOptions& call) {
  ASSIGN_OR_RETURN(const CheckpointName name, CheckpointName::Parse(after));
  if (name.run() != run) return InvalidArgument("{} is not a checkpoint of {}", after, run);
  const absl::StatusOr<CheckpointInfo> found = client.Get(after, call);
  if (found.ok()) return found->version;
  const std::optional<int64_t> step = name.DefaultStep();
  if (!absl::IsNotFound(found.status()) || !step) return found.status();
  // Retention never takes the latest, so what it took has a later step after it.
  ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> all, client.List(run, call));
  const auto later = std::ranges::find_if(all, [&](const auto& it) { return it.step > step; });
  if (later == all.end()) return found.status();
  return later->version - 1;
}

}  // namespace

absl::StatusOr<Follower> Client::Follow(std::string_view run, const FollowOptions& options) const {
  RETURN_IF_ERROR(ValidateRun(run));
  RETURN_IF_ERROR(
      internal::RequireFeature(*connection_, kFollowFeature, "follow a run", options.call));
  if (options.after_version && !options.after.empty()) {
    return InvalidArgument("begin after a checkpoint or after a version, but not both");
  }
  Follower follower;
  follower.connection_ = connection_;
  follower.run_ = run;
  follower.newest_ = options.newest;
  if (options.after_version) {
    follower.after_version_ = *options.after_version;
  } else {
    ASSIGN_OR_RETURN(follower.after_version_,
                     options.after.empty() ? BeforeLatest(*this, run, options.call)
                                           : PlaceOf(*this, run, options.after, options.call));
  }
  return follower;
}

absl::StatusOr<std::optional<CheckpointInfo>> Follower::Next(absl::Duration wait,
                                                             const CallOptions& call) {
  v1::AwaitCheckpointRequest request;
  request.set_run(run_);
  request.set_after_version(after_version_);
  request.set_newest(newest_);
  const absl::Time end = Clock::Real().Steady() + wait;
  v1::AwaitCheckpointResponse reply;
  do {
    const absl::Duration held = std::clamp(end - Clock::Real().Steady(), absl::ZeroDuration(),
                                           absl::Seconds(kLongestAwaitSeconds));
    request.set_wait_ms(absl::ToInt64Milliseconds(absl::Ceil(held, absl::Milliseconds(1))));
    // The server is silent while it holds the call, and looks at its deadlines only now and then.
    const CallOptions patient{call.timeout + held + absl::Seconds(1), call.keep_going};
    RETURN_IF_ERROR(
        internal::Ask(*connection_, "AdminService/AwaitCheckpoint", request, &reply, patient));
  } while (!reply.has_checkpoint() && Clock::Real().Steady() < end);
  if (!reply.has_checkpoint()) return std::nullopt;
  after_version_ = reply.checkpoint().version();
  return internal::InfoFromProto(reply.checkpoint());
}

}  // namespace shardkeep
