// What `latest` means to the ranks of a job that runs again and again under one id.
#include "server/store/store.h"
#include "shardkeep/v1/planning.pb.h"
#include "tests/support/checks.h"
#include "tests/support/test_server.h"

namespace shardkeep::server {
namespace {

constexpr char kHesitates[] = "hesitates";

class Latest : public testing::Test {
 protected:
  struct Started {
    int rank;
    absl::Time at;
    uint64_t incarnation = RandomId();
  };
  enum class End { kFinishes, kBreaks };

  Latest() { Commit("run/a"); }

  void Commit(const std::string& name) { Must(server_.Save(name, NoisyState({RandomId()}))); }

  Started Start(int rank) {
    server_.clock().Skip(absl::Seconds(1));
    return {rank, server_.clock().Steady()};
  }

  // The name that the process is given, or else the error's text.
  std::string Load(const Started& process, End end = End::kFinishes, uint64_t resume = 0) {
    server_.clock().Skip(absl::Seconds(1));
    v1::OpenLoad open;
    open.set_resume_manifest_id(resume);
    v1::Member& member = *open.mutable_member();
    member.set_job("job");
    member.set_rank(process.rank);
    member.set_world_size(world_size_);
    member.set_incarnation(process.incarnation);
    member.set_age_ms(absl::ToInt64Milliseconds(server_.clock().Steady() - process.at));
    const auto presence = server_.store().attempts.Enter("run", member);
    if (!presence.ok()) return std::string(Message(presence.status()));
    const auto reader =
        server_.store().loads.Open(*CheckpointName::Parse(resume != 0 ? "run/a" : "run/latest"),
                                   open, (*presence)->process(), [] {});
    if (!reader.ok()) return std::string(Message(reader.status()));
    if (*reader == nullptr) return kHesitates;
    if (end == End::kFinishes) (*reader)->Close();
    return (*reader)->opened().checkpoint.name();
  }

  std::string LoadPatiently(const Started& process) {
    for (int i = 0; i < 10; ++i) {
      if (std::string name = Load(process); name != kHesitates) return name;
    }
    return kHesitates;
  }

  int world_size_ = 2;
  SimulatedDisk disk_;
  TestServer server_{disk_};
};

TEST_F(Latest, EachRunOfRanksThatNeverOverlapGetsItsOwnAnswer) {
  world_size_ = 3;
  ASSERT_OK(server_.admin().SetRetention("run", {.keep_last = 1}));
  for (const std::vector<int>& order : {std::vector{0, 1, 2}, {0, 1, 2}, {2, 0, 1}, {1, 2, 0}}) {
    const std::string name = fmt::format("run/{}", RandomId());
    Commit(name);
    for (const int rank : order) EXPECT_EQ(Load(Start(rank)), name);
  }
}

TEST_F(Latest, AFinishedLoadHoldsNothing) {
  for (const int rank : {0, 1}) EXPECT_EQ(Load(Start(rank)), "run/a");
  ASSERT_OK(server_.client().Delete("run/a"));
  Must(server_.admin().Collect());
  EXPECT_EQ(server_.PackBytes(), 0);
}

TEST_F(Latest, ARankThatStartsAfterACommitAgreesWithThoseBeforeIt) {
  EXPECT_EQ(Load(Start(0)), "run/a");
  Commit("run/b");
  EXPECT_EQ(LoadPatiently(Start(1)), "run/a");
  for (const int rank : {0, 1}) EXPECT_EQ(Load(Start(rank)), "run/b");
}

TEST_F(Latest, RanksThatRunTogetherNeverHesitate) {
  const Started zero = Start(0);
  const Started one = Start(1);
  EXPECT_EQ(Load(zero), "run/a");
  Commit("run/b");
  EXPECT_EQ(Load(one), "run/a");
}

TEST_F(Latest, AnAttemptThatDiedInItsLoadLeavesNothingToTheNext) {
  EXPECT_EQ(Load(Start(0), End::kBreaks), "run/a");
  Commit("run/b");
  for (const int rank : {1, 0}) EXPECT_EQ(Load(Start(rank)), "run/b");
}

TEST_F(Latest, ARankWhoseStreamBrokeAndResumedHasNotDied) {
  const Started zero = Start(0);
  EXPECT_EQ(Load(zero, End::kBreaks), "run/a");
  const auto opened = Must(server_.store().catalog.Get(*CheckpointName::Parse("run/a")));
  Load(zero, End::kFinishes, opened.manifest_id());
  Commit("run/b");
  EXPECT_EQ(LoadPatiently(Start(1)), "run/a");
}

TEST_F(Latest, ARankThatWasTakenForDeadIsRefusedIfItsFellowGotAnotherAnswer) {
  const Started zero = Start(0);
  EXPECT_EQ(Load(zero, End::kBreaks), "run/a");
  Commit("run/b");
  EXPECT_EQ(Load(Start(1)), "run/b");
  const auto opened = Must(server_.store().catalog.Get(*CheckpointName::Parse("run/a")));
  EXPECT_THAT(Load(zero, End::kFinishes, opened.manifest_id()),
              testing::HasSubstr("earlier attempt"));
}

// Its rank 0 had finished, and its rank 1 never asked.
class AfterADeadAttempt : public Latest {
 protected:
  AfterADeadAttempt() { Load(Start(0)); }
};

TEST_F(AfterADeadAttempt, ARankThatHadAskedBeginsAfresh) {
  Commit("run/b");
  for (const int rank : {0, 1}) EXPECT_EQ(Load(Start(rank)), "run/b");
}

TEST_F(AfterADeadAttempt, ARankThatHadNotAskedHesitatesUntilAnotherShowsTheRestart) {
  Commit("run/b");
  const Started zero = Start(0);
  const Started one = Start(1);
  EXPECT_EQ(Load(one), kHesitates);
  EXPECT_EQ(Load(zero), "run/b");
  EXPECT_EQ(Load(one), "run/b");
}

TEST_F(AfterADeadAttempt, RanksAreRefusedRatherThanMixedIfTheOtherComesTooLate) {
  Commit("run/b");
  const Started zero = Start(0);
  EXPECT_EQ(LoadPatiently(Start(1)), "run/a");
  EXPECT_THAT(Load(zero), testing::HasSubstr("start the job again"));
  const std::array next = {Start(1), Start(0)};
  for (const Started& process : next) EXPECT_EQ(Load(process), "run/b");
}

TEST_F(AfterADeadAttempt, ARankThatGotTheOldAnswerCannotGoOnWithOneThatStartsLaterStill) {
  Commit("run/b");
  const Started one = Start(1);
  EXPECT_EQ(LoadPatiently(one), "run/a");
  EXPECT_EQ(Load(Start(0)), "run/b");
  EXPECT_THAT(Load(one), testing::HasSubstr("earlier attempt"));
}

TEST_F(AfterADeadAttempt, OneThatDiesHesitatingLeavesNothingEither) {
  Commit("run/b");
  EXPECT_EQ(Load(Start(1)), kHesitates);
  EXPECT_EQ(Load(Start(1)), "run/b");
}

TEST_F(AfterADeadAttempt, TheRunsThatFollowAreNotPairedWrongly) {
  for (const char* next : {"run/b", "run/c", "run/d"}) {
    const std::string latest = Must(server_.client().Get("run/latest")).name;
    const std::array ranks = {Start(1), Start(0)};
    for (const Started& process : ranks) EXPECT_EQ(Load(process), latest);
    Commit(next);
  }
}

}  // namespace
}  // namespace shardkeep::server
