// Ranks that race, disagree, stall and restart never give a mixed checkpoint or a silent wait.
#include <future>
#include <latch>

#include "server/store/store.h"
#include "tests/support/checks.h"
#include "tests/support/test_server.h"

namespace shardkeep::server {
namespace {

using absl::StatusCode;
using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;

// A rank that stops in the middle of writing until it is let go.
class Pause {
 public:
  void Apply(SaveEntry& entry) {
    entry.shards[0].fetch = [this, shard = entry.shards[0]](const Box& region, MutableBytes out) {
      if (!reached_once_.test_and_set()) reached_.count_down();
      released_.wait();
      return ReadShard(shard, DType::kUint8, region, out);
    };
  }
  void AwaitReached() { reached_.wait(); }
  void Release() { released_.count_down(); }

 private:
  std::atomic_flag reached_once_;
  std::latch reached_{1};
  std::latch released_{1};
};

class Coordination : public testing::Test {
 protected:
  std::future<absl::Status> Start(const State& state, const SaveOptions& options,
                                  Pause* pause = nullptr) {
    std::vector<SaveEntry> entries = RowsOf(state, options.member.rank, options.member.world_size);
    if (pause != nullptr) pause->Apply(entries[0]);
    return std::async(std::launch::async, [this, entries, options] {
      return client_.Save("run/a", entries, options).status();
    });
  }

  static SaveOptions As(int rank, int world_size, absl::Duration timeout = absl::Minutes(5)) {
    return {.member = {"job", "", rank, world_size, 0}, .call = {timeout}};
  }

  Operation AwaitOperation(const std::function<bool(const Operation&)>& wanted) {
    for (;; absl::SleepFor(absl::Milliseconds(2))) {
      for (const Operation& open : Must(server_.admin().Status()).operations) {
        if (wanted(open)) return open;
      }
    }
  }
  Operation AwaitOnly(const std::vector<int>& ranks) {
    return AwaitOperation([&](const Operation& open) { return open.waiting_for == ranks; });
  }

  void ExpectNothingPublished() { EXPECT_THAT(Must(client_.List("run")), IsEmpty()); }

  const State first_ = NoisyState({1, 2});
  const State second_ = NoisyState({3, 4});
  SimulatedDisk disk_;
  TestServer server_{disk_};
  const Client& client_ = server_.client();
};

TEST_F(Coordination, TwoJobsOnOneNameNeverMix) {
  for (int round = 0; round < 30; ++round) {
    const std::string name = fmt::format("run/{}", round / 2);
    const std::vector<absl::Status> statuses = OnRanks(6, [&](int i) {
      const SaveOptions options{.member = {i < 3 ? "one" : "two", "", i % 3, 3},
                                .overwrite = round % 2 == 1};
      return client_.Save(name, RowsOf(i < 3 ? first_ : second_, i % 3, 3), options).status();
    });
    for (int i = 0; i < 6; ++i) EXPECT_EQ(statuses[i], statuses[i / 3 * 3]);
    const State read = Must(server_.Read(name));
    EXPECT_TRUE((statuses[0].ok() && read == first_) || (statuses[3].ok() && read == second_));
    if (round % 2 == 0) EXPECT_NE(statuses[0].ok(), statuses[3].ok());
  }
}

TEST_F(Coordination, AJobRestartedInMidSaveNeverMixes) {
  const auto as = [](int rank, uint64_t incarnation) {
    SaveOptions options = As(rank, 2);
    options.member.incarnation = incarnation;
    return options;
  };
  Pause pause;
  auto old0 = Start(first_, as(0, 100));
  auto old1 = Start(first_, as(1, 101), &pause);
  pause.AwaitReached();
  AwaitOnly({1});  // Rank 0's half of the old attempt is durable.
  auto new1 = Start(second_, as(1, 201));
  EXPECT_THAT(old0.get(), Fails(Reason::kJobRestarted, "job"));
  pause.Release();
  EXPECT_THAT(old1.get(), Fails(Reason::kJobRestarted, "job"));
  EXPECT_THAT(Start(first_, as(0, 100)).get(), Fails(Reason::kJobRestarted, "earlier attempt"));
  ExpectNothingPublished();
  EXPECT_OK(Start(second_, as(0, 200)).get());
  EXPECT_OK(new1.get());
  EXPECT_EQ(Must(server_.Read("run/a")), second_);
}

TEST_F(Coordination, AttemptsDoNotMixThoughTheServerHasForgottenThem) {
  const auto as = [](int rank, uint64_t incarnation) {
    return SaveOptions{.member = {"job", "", rank, 2, 0, incarnation}, .overwrite = true};
  };
  auto earlier = Start(first_, as(0, 100));
  ASSERT_OK(Start(first_, as(1, 101)).get());
  ASSERT_OK(earlier.get());
  server_.Restart();
  auto new0 = Start(second_, as(0, 200));
  EXPECT_THAT(Start(first_, as(1, 101)).get(), Fails(Reason::kJobRestarted, "earlier attempt"));
  EXPECT_OK(Start(second_, as(1, 201)).get());
  EXPECT_OK(new0.get());
  EXPECT_EQ(Must(server_.Read("run/a")), second_);
}

TEST_F(Coordination, ARankThatNeverArrivesIsNamed) {
  auto zero = Start(first_, As(0, 4));
  auto two = Start(first_, As(2, 4));
  AwaitOnly({1, 3});
  server_.clock().Skip(absl::Minutes(6));
  for (const absl::Status& status : {zero.get(), two.get()}) {
    EXPECT_THAT(status, Fails(Reason::kRanksMissing, "ranks 1, 3 of 4 did not join within 5m"));
    EXPECT_THAT(GetErrorInfo(status).ranks, ElementsAre(1, 3));
  }
  ExpectNothingPublished();
}

TEST_F(Coordination, ARankThatIsConnectedButStalledIsNamed) {
  Pause pause;
  auto zero = Start(first_, As(0, 2));
  auto one = Start(first_, As(1, 2), &pause);
  pause.AwaitReached();
  AwaitOnly({1});
  server_.clock().Skip(absl::Minutes(6));
  EXPECT_THAT(zero.get(), Fails(Reason::kRanksStalled, "rank 1 made no progress"));
  pause.Release();
  EXPECT_THAT(one.get(), Fails(Reason::kRanksStalled, "rank 1"));
  ExpectNothingPublished();
}

TEST_F(Coordination, OneRanksFailureReachesTheOthersEvenIfTheyComeLater) {
  auto early = Start(first_, As(0, 3));
  AwaitOnly({1, 2});
  EXPECT_OK(client_.AbandonSave("run/a", "CUDA out of memory", As(1, 3)));
  EXPECT_THAT(early.get(), Fails(Reason::kRankFailed, "rank 1 failed: CUDA out of memory"));
  EXPECT_THAT(Start(first_, As(2, 3)).get(), Fails(Reason::kRankFailed, "CUDA out of memory"));
  ExpectNothingPublished();
}

TEST_F(Coordination, CancellingOneRankFailsAll) {
  auto patient = Start(first_, As(0, 3));
  SaveOptions impatient = As(1, 3);
  std::atomic<bool> going = true;
  impatient.call.keep_going = [&](int64_t) { return going.load(); };
  auto cancelled = Start(first_, impatient);
  AwaitOnly({2});
  going = false;
  EXPECT_THAT(cancelled.get(), Fails(StatusCode::kCancelled, ""));
  EXPECT_THAT(patient.get(), Fails(Reason::kRankFailed, "rank 1"));
}

TEST_F(Coordination, AnOperatorSeesWhoIsAwaitedAndAborts) {
  auto waiting = Start(first_, As(0, 2));
  const Operation open = AwaitOnly({1});
  EXPECT_EQ(open.name, "run/a");
  EXPECT_OK(server_.admin().Abort(open.id));
  EXPECT_THAT(waiting.get(), Fails(StatusCode::kAborted, "operator"));
  EXPECT_THAT(server_.admin().Abort(open.id), Fails(StatusCode::kNotFound, ""));
}

TEST_F(Coordination, RanksThatDisagreeAllHearWhy) {
  SaveOptions other = As(1, 2);
  other.step = 7;
  auto zero = Start(first_, As(0, 2));
  EXPECT_THAT(Start(first_, other).get(), Fails(Reason::kRanksDisagree, "the step"));
  EXPECT_THAT(zero.get(), Fails(Reason::kRanksDisagree, "the step"));
}

TEST_F(Coordination, LargeReplicasThatDifferAreRefused) {
  const std::vector<State> held = {NoisyState({1}, kMiB), NoisyState({2}, kMiB)};
  EXPECT_THAT(
      OnRanks(2, [&](int rank) { return server_.Save("run/a", held[rank], As(rank, 2)).status(); }),
      Each(Fails(Reason::kReplicasDiffer, "'t0'")));
  ExpectNothingPublished();
}

TEST_F(Coordination, AnOverwriteIsACompareAndSwap) {
  Must(server_.Save("run/a", first_));
  EXPECT_THAT(server_.Save("run/a", first_), Fails(StatusCode::kAlreadyExists, "run/a"));
  Pause pause;
  const State third = NoisyState({5});
  auto slow = Start(third, {.overwrite = true}, &pause);
  pause.AwaitReached();
  EXPECT_EQ(Must(server_.Read("run/a")), first_);
  Must(server_.Save("run/a", second_, {.overwrite = true}));
  pause.Release();
  EXPECT_THAT(slow.get(), Fails(Reason::kOverwriteRace, "run/a"));
  EXPECT_EQ(Must(server_.Read("run/a")), second_);
}

TEST_F(Coordination, ASaveThatIsCancelledAsItCommitsDoesNotOvertakeTheNext) {
  std::atomic<bool> committing = false;
  disk_.SetHook([&](const SimulatedDisk::Step& step) {
    if (step.path.find("/manifests/") != std::string::npos && !committing.exchange(true)) {
      absl::SleepFor(absl::Milliseconds(500));
    }
    return absl::OkStatus();
  });
  const SaveOptions interrupted{.call = {.keep_going = [&](int64_t) { return !committing; }}};
  server_.Save("run/a", first_, interrupted).IgnoreError();
  EXPECT_OK(client_.Get("run/a"));
  EXPECT_OK(server_.Save("run/a", second_, {.overwrite = true}));
  EXPECT_EQ(Must(server_.Read("run/a")), second_);
  disk_.SetHook(nullptr);
}

TEST_F(Coordination, APinPlacedDuringAnOverwriteStopsIt) {
  Must(server_.Save("run/a", first_));
  Pause pause;
  auto slow = Start(second_, {.overwrite = true}, &pause);
  pause.AwaitReached();
  Must(server_.admin().SetPinned("run/a", true));
  pause.Release();
  EXPECT_THAT(slow.get(), Fails(Reason::kPinned, "run/a"));
  EXPECT_THAT(client_.Delete("run/a"), Fails(Reason::kPinned, "run/a"));
}

TEST_F(Coordination, LatestMeansOneThingToAllTheRanksOfALoad) {
  Must(server_.Save("run/1", first_));
  EXPECT_EQ(Must(ReadState(client_, "run/latest", {"load", "", 0, 2})), first_);
  Must(server_.Save("run/2", second_));
  ASSERT_OK(client_.Delete("run/1"));
  server_.CollectAll();
  EXPECT_EQ(Must(ReadState(client_, "run/latest", {"load", "", 1, 2})), first_);
  EXPECT_EQ(Must(ReadState(client_, "run/latest", {"load", "", 1, 2})), second_);
}

TEST_F(Coordination, ASaveRidesThroughARestartWithoutSendingAgain) {
  Pause pause;
  auto zero = std::async(std::launch::async,
                         [&] { return client_.Save("run/a", RowsOf(first_, 0, 2), As(0, 2)); });
  auto one = Start(first_, As(1, 2), &pause);
  pause.AwaitReached();
  AwaitOnly({1});
  server_.Restart();
  pause.Release();
  // Only rank 0's half was durable. Rank 1 may send its own again once it notices the restart.
  EXPECT_EQ(Must(zero.get()).sent_bytes, 1000);
  EXPECT_OK(one.get());
  EXPECT_EQ(Must(server_.Read("run/a")), first_);
}

TEST(Connecting, NoServerIsAnErrorThatNamesTheAddress) {
  const std::string address = TestServer().address();
  const Client client =
      Must(Client::Create({.address = address, .connect_timeout = absl::Milliseconds(100)}));
  EXPECT_THAT(client.Save("run/a", {}), Fails(StatusCode::kUnavailable, address));
}

TEST(Overload, AStalledStreamGivesWayToThoseThatWait) {
  TestServer server({.listen = {.max_streams = 1, .idle_limit = absl::Milliseconds(100)}});
  const State state = NoisyState({1, 2}, kPieceBytes);
  std::vector<SaveEntry> entries = Whole(state);
  Pause pause;
  pause.Apply(entries[1]);  // After the first piece has opened a stream.
  auto stalled =
      std::async(std::launch::async, [&] { return server.client().Save("slow/a", entries); });
  pause.AwaitReached();
  EXPECT_OK(server.Save("quick/a", state));
  pause.Release();
  EXPECT_OK(stalled.get());
  EXPECT_EQ(Must(server.Read("slow/a")), state);
}

}  // namespace
}  // namespace shardkeep::server
