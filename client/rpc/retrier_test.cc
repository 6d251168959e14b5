#include "client/rpc/retrier.h"

#include "shardkeep/v1/types.pb.h"
#include "tests/support/checks.h"

namespace shardkeep::internal {
namespace {

using absl::Seconds;
using absl::StatusCode;
using testing::AllOf;
using testing::Ge;
using testing::Le;

// Only sleeping moves it.
class StillClock final : public Clock {
 public:
  absl::Time Steady() const override { return now_; }
  void Sleep(absl::Duration duration) const override {
    now_ += absl::Ceil(duration, absl::Microseconds(1));
  }
  absl::Duration elapsed() const { return now_ - absl::UnixEpoch(); }

 private:
  mutable absl::Time now_ = absl::UnixEpoch();
};

class Retrying : public testing::Test {
 protected:
  absl::Status Run(const std::function<absl::Status()>& attempt) {
    return Retrier(monitor_).Run([&] {
      ++attempts_;
      return attempt();
    });
  }
  static absl::Status Broken() { return absl::UnavailableError("reset"); }

  StillClock clock_;
  CallOptions call_{.timeout = Seconds(60)};
  absl::Status revival_;
  const std::shared_ptr<Connection> connection_ = Must(Connection::Create(
      {.address = "127.0.0.1:1"}, [this](const CallOptions&) { return revival_; }));
  CallMonitor monitor_{*connection_, call_, "", absl::ZeroDuration(), clock_};
  int attempts_ = 0;
};

TEST_F(Retrying, AServerThatNeverAnsweredIsGivenUpSoon) {
  EXPECT_THAT(Run(Broken), Fails(StatusCode::kUnavailable, "cannot reach a server at 127.0.0.1:1"));
  EXPECT_THAT(clock_.elapsed(), AllOf(Ge(Seconds(2)), Le(Seconds(2.1))));
}

TEST_F(Retrying, OneThatHasAnsweredGetsTheWholeTimeoutAtAboutOneTryASecond) {
  connection_->SetReached();
  EXPECT_THAT(Run(Broken), Fails(StatusCode::kUnavailable, "reset"));
  EXPECT_THAT(clock_.elapsed(), AllOf(Ge(Seconds(60)), Le(Seconds(60.1))));
  EXPECT_THAT(attempts_, AllOf(Ge(60), Le(130)));
}

TEST_F(Retrying, ALastingFailureIsNotRepeated) {
  EXPECT_THAT(Run([] { return NotFound("no such run"); }),
              Fails(StatusCode::kNotFound, "no such run"));
  EXPECT_THAT(Run([&] { return monitor_.Fatal(Broken()); }), Fails(StatusCode::kUnavailable, ""));
  EXPECT_EQ(attempts_, 2);
}

TEST_F(Retrying, AFaultThatSeldomPassesGetsThreeMoreTries) {
  EXPECT_THAT(Run([] { return Error({Reason::kObjectStore}, "403"); }),
              Fails(Reason::kObjectStore, "403"));
  EXPECT_EQ(attempts_, 4);
}

TEST_F(Retrying, AttemptsThatGainGoOnPastTheTimeout) {
  connection_->SetReached();
  EXPECT_OK(Run([&] {
    clock_.Sleep(Seconds(50));
    monitor_.Progress(1);
    monitor_.Gain();
    return attempts_ < 100 ? Broken() : absl::OkStatus();
  }));
}

TEST_F(Retrying, SignsOfLifeAloneDoNotKeepACallGoing) {
  connection_->SetReached();
  const auto answers_and_breaks = [&] {
    clock_.Sleep(absl::Milliseconds(1));
    monitor_.Alive();
    return Broken();
  };
  EXPECT_THAT(Run(answers_and_breaks), Fails(StatusCode::kUnavailable, "reset"));
  EXPECT_THAT(clock_.elapsed(), AllOf(Ge(Seconds(60)), Le(Seconds(62))));
}

TEST_F(Retrying, ADeadlineSaysWhatWentWrongBeforeAndWhatTheServerWaitedFor) {
  const auto hangs_the_second_time = [&] {
    if (attempts_ == 1) return Broken();
    v1::Heartbeat heartbeat;
    heartbeat.set_waiting_for("its disk");
    monitor_.Hear(heartbeat, Purpose::kData);
    clock_.Sleep(Seconds(61));
    return monitor_.tick()();
  };
  EXPECT_THAT(
      Run(hangs_the_second_time),
      Fails(StatusCode::kDeadlineExceeded, "(it was waiting for its disk) (before that: reset)"));
}

TEST_F(Retrying, CancellingEndsAPause) {
  connection_->SetReached();
  call_.keep_going = [&](int64_t) { return clock_.elapsed() < Seconds(10); };
  EXPECT_THAT(Run(Broken), Fails(StatusCode::kCancelled, ""));
  EXPECT_LE(clock_.elapsed(), Seconds(10.1));
}

TEST_F(Retrying, AServerThatCannotBeStartedAgainEndsTheCall) {
  revival_ = absl::FailedPreconditionError("the directory was replaced");
  EXPECT_EQ(Run(Broken), revival_);
}

}  // namespace
}  // namespace shardkeep::internal
