#include "server/rpc/simple_calls.h"

#include <deque>
#include <optional>

#include "common/clock.h"

namespace shardkeep::server {
namespace {

constexpr size_t kMaxQueuedReplies = 2;

class SimpleHandler final : public Handler, private Replies {
 public:
  SimpleHandler(CallContext context, const Answer& answer, bool is_long)
      : context_(std::move(context)), answer_(answer), is_long_(is_long) {}

  ~SimpleHandler() override {
    {
      const MutexLock lock(mu_);
      over_ = true;
      taken_.NotifyAll();
    }
    if (thread_.joinable()) thread_.join();
  }

  Step Poll() override {
    const MutexLock lock(mu_);
    if (replies_.empty()) return outcome_ ? Step(*outcome_) : Wait();
    Outbound reply = std::move(replies_.front());
    replies_.pop_front();
    taken_.NotifyAll();
    return reply;
  }

  absl::Status OnRequest(const Inbound& request) override {
    if (std::exchange(asked_, true)) return InvalidArgument("this call takes one request");
    if (is_long_) {
      thread_ = std::jthread([this, request] {
        Run(request);
        context_.wake();
      });
    } else {
      Run(request);
    }
    return absl::OkStatus();
  }

  absl::Status OnRequestsEnd() override {
    return asked_ ? absl::OkStatus() : InvalidArgument("this call needs a request");
  }

 private:
  void Run(const Inbound& request) {
    const absl::Status outcome = answer_(context_, request, *this);
    const MutexLock lock(mu_);
    outcome_ = outcome;
  }

  absl::Status Send(const google::protobuf::MessageLite& response) override {
    const MutexLock lock(mu_);
    while (is_long_ && replies_.size() >= kMaxQueuedReplies && !over_) taken_.Wait(mu_);
    if (over_) return absl::CancelledError("the call is over");
    replies_.push_back(Encode(response));
    sent_at_ = Clock::Real().Steady();
    context_.wake();
    return absl::OkStatus();
  }

  absl::Status KeepAlive(const google::protobuf::MessageLite& response) override {
    {
      const MutexLock lock(mu_);
      if (!over_ && Clock::Real().Steady() - sent_at_ < absl::Seconds(1)) return absl::OkStatus();
    }
    return Send(response);
  }

  const CallContext context_;
  const Answer& answer_;
  const bool is_long_;
  bool asked_ = false;

  Mutex mu_;
  CondVar taken_;
  std::deque<Outbound> replies_ ABSL_GUARDED_BY(mu_);
  std::optional<absl::Status> outcome_ ABSL_GUARDED_BY(mu_);
  bool over_ ABSL_GUARDED_BY(mu_) = false;
  absl::Time sent_at_ ABSL_GUARDED_BY(mu_) = Clock::Real().Steady();
  std::jthread thread_;
};

}  // namespace

Method MakeMethod(Traffic traffic, Answer answer) {
  return {traffic, [traffic, answer = std::move(answer)](CallContext context) {
            return std::make_unique<SimpleHandler>(std::move(context), answer,
                                                   traffic == Traffic::kLongWork);
          }};
}

}  // namespace shardkeep::server
