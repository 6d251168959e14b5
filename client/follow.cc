// Following a run. The follower's place is a version, so the server remembers nothing about it.
#include <algorithm>

#include "client/rpc/convert.h"
#include "client/rpc/features.h"
#include "client/rpc/session.h"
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

class RunFollower final : public Follower {
 public:
  RunFollower(std::shared_ptr<internal::Connection> connection, v1::AwaitCheckpointRequest request)
      : connection_(std::move(connection)), request_(std::move(request)) {}

  absl::StatusOr<std::optional<CheckpointInfo>> Next(absl::Duration wait,
                                                     const CallOptions& call) override {
    const absl::Time end = Clock::Real().Steady() + wait;
    v1::AwaitCheckpointResponse reply;
    do {
      RETURN_IF_ERROR(AskOnce(end, call, &reply));
    } while (!reply.has_checkpoint() && Clock::Real().Steady() < end);
    if (!reply.has_checkpoint()) return std::nullopt;
    request_.set_after_version(reply.checkpoint().version());
    return internal::InfoFromProto(reply.checkpoint());
  }

 private:
  absl::Status AskOnce(absl::Time end, const CallOptions& call,
                       v1::AwaitCheckpointResponse* reply) {
    const absl::Duration held = std::clamp(end - Clock::Real().Steady(), absl::ZeroDuration(),
                                           absl::Seconds(kLongestAwaitSeconds));
    request_.set_wait_ms(absl::ToInt64Milliseconds(absl::Ceil(held, absl::Milliseconds(1))));
    // The server is silent while it holds the call, and looks at its deadlines only now and then.
    internal::CallMonitor monitor(*connection_, call, "", /*grace=*/held + absl::Seconds(1));
    const auto begin = [](internal::Stream& stream) {
      stream.SlowTicks(absl::Milliseconds(250));
      return absl::OkStatus();
    };
    return session_.Run(monitor, begin, [&](internal::Stream& stream) {
      RETURN_IF_ERROR(stream.Send(Encode(request_), monitor.tick()));
      return stream.Receive(reply, monitor.tick());
    });
  }

  const std::shared_ptr<internal::Connection> connection_;
  v1::AwaitCheckpointRequest request_;
  internal::Session session_{"AdminService/AwaitCheckpoint"};
};

}  // namespace

absl::StatusOr<std::unique_ptr<Follower>> Client::Follow(std::string_view run,
                                                         const FollowOptions& options) const {
  RETURN_IF_ERROR(ValidateRun(run));
  if (options.after_version && !options.after.empty()) {
    return InvalidArgument("begin after a checkpoint or after a version, but not both");
  }
  RETURN_IF_ERROR(
      internal::RequireFeature(*connection_, kFollowFeature, "follow a run", options.call));
  uint64_t version = options.after_version.value_or(0);
  if (!options.after_version) {
    ASSIGN_OR_RETURN(version, options.after.empty()
                                  ? BeforeLatest(*this, run, options.call)
                                  : PlaceOf(*this, run, options.after, options.call));
  }
  v1::AwaitCheckpointRequest request;
  request.mutable_run()->assign(run);
  request.set_after_version(version);
  request.set_newest(options.newest);
  return std::make_unique<RunFollower>(connection_, std::move(request));
}

}  // namespace shardkeep
