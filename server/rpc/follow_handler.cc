// AdminService.AwaitCheckpoint: one follower, who asks for one commit at a time.
#include "common/limits.h"
#include "common/status.h"
#include "server/rpc/methods.h"
#include "server/store/store.h"
#include "shardkeep/v1/admin.pb.h"

namespace shardkeep::server {
namespace {

constexpr absl::Duration kLongestAwait = absl::Seconds(kLongestAwaitSeconds);

class FollowHandler final : public Handler {
 public:
  explicit FollowHandler(CallContext context)
      : context_(std::move(context)), store_(context_.store()) {}

  Step Poll() override {
    if (!request_) return finished_ ? Step(absl::OkStatus()) : Wait();
    // The token may have been revoked during the wait.
    RETURN_IF_ERROR(context_.caller.Require(Right::kRead, ProjectOf(request_->run())));
    ASSIGN_OR_RETURN(std::optional<v1::Checkpoint> next, Next(*request_));
    if (!next && store_.clock.Steady() < deadline_) return Hold();
    request_.reset();
    subscription_ = nullptr;
    v1::AwaitCheckpointResponse response;
    if (next) *response.mutable_checkpoint() = *std::move(next);
    return Encode(response);
  }

  absl::Status OnRequest(const Inbound& frame) override {
    v1::AwaitCheckpointRequest& request = request_.emplace();
    RETURN_IF_ERROR(Decode(frame, &request).status());
    RETURN_IF_ERROR(context_.caller.Require(Right::kRead, ProjectOf(request.run())));
    RETURN_IF_ERROR(ValidateRun(request.run()));
    ASSIGN_OR_RETURN(const v1::AppliedRow applied, store_.catalog.Applied());
    if (request.after_version() > applied.number()) {
      return Error(absl::StatusCode::kFailedPrecondition,
                   "cannot follow {} from version {}, which this store has not reached; was it "
                   "replaced, or restored from a backup?",
                   request.run(), request.after_version());
    }
    deadline_ =
        store_.clock.Steady() + std::min(absl::Milliseconds(request.wait_ms()), kLongestAwait);
    ASSIGN_OR_RETURN(subscription_,
                     store_.followers.Subscribe(request.run(), deadline_, context_.wake));
    return absl::OkStatus();
  }

  absl::Status OnRequestsEnd() override {
    finished_ = true;
    return absl::OkStatus();
  }

 private:
  Catalog::Maybe<v1::Checkpoint> Next(const v1::AwaitCheckpointRequest& request) const {
    std::optional<v1::Checkpoint> next;
    if (request.newest()) {
      ASSIGN_OR_RETURN(next, store_.catalog.Latest(request.run()));
      return next && next->version() > request.after_version() ? next : std::nullopt;
    }
    RETURN_IF_ERROR(store_.catalog.ForEachInRun(request.run(), request.after_version() + 1,
                                                [&](const v1::Checkpoint& found) {
                                                  next = found;
                                                  return false;
                                                }));
    return next;
  }

  const CallContext context_;
  Store& store_;
  std::optional<v1::AwaitCheckpointRequest> request_;
  absl::Time deadline_;
  Followers::Subscription subscription_;
  bool finished_ = false;
};

}  // namespace

std::unique_ptr<Handler> MakeFollowHandler(CallContext context) {
  return std::make_unique<FollowHandler>(std::move(context));
}

}  // namespace shardkeep::server
