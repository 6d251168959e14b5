// The log as the one commit point: fencing, snapshots, retries and retention.
#include "server/store.h"
#include "tests/support/checks.h"
#include "tests/support/test_server.h"

namespace shardkeep {
namespace {

using testing::ElementsAre;

class Logged : public testing::Test {
 protected:
  void Save(const std::string& name, const std::string& loss = "") {
    Must(server_.Save(name, NoisyState({1}), {.labels = {{"loss", loss}}}));
  }
  std::vector<std::string> Names() { return Must(AllNames(server_.store())); }
  void Retain(const Retention& policy) { Must(server_.admin().SetRetention("r", policy)); }

  SimulatedDisk disk_;
  TestServer server_{disk_, {.store = {.records_per_snapshot = 5}}};
};

TEST_F(Logged, StaysShortAndStillRebuildsEverything) {
  Retain({.keep_last = 2});
  for (int step = 10; step < 50; ++step) {
    Save(fmt::format("r/{}", step));
    if (step == 10) Must(server_.admin().SetPinned("r/10", true));
    ASSERT_OK(server_.store().ledger.Maintain());
  }
  EXPECT_LT(Must(server_.store().blobs->List("log")).size(), 16);
  const std::unique_ptr<SimulatedDisk> copy = disk_.AfterPowerLoss(0);
  TestServer rebuilt(*copy, {.store = {.rebuild = StoreOptions::Rebuild::kYes}});
  Must(rebuilt.Save("r/50", {}));
  EXPECT_THAT(Must(AllNames(rebuilt.store())), ElementsAre("r/10", "r/49", "r/50"));
}

TEST_F(Logged, ALaterServerStopsAnEarlierOneEvenAfterSnapshots) {
  Save("r/1");
  SimulatedDisk elsewhere;
  const OpenedDisk own_catalog = Must(OpenedDisk::Open(elsewhere));
  Rows& rows = *own_catalog.store->rows;
  RowChanges emptied;
  ASSERT_OK(rows.Scan("", "", [&](std::string_view key, std::string_view) {
    return emptied.emplace(key, std::nullopt).second;
  }));
  ASSERT_OK(rows.Write(emptied));
  Ledger later(*server_.store().blobs, rows, Clock::Real(), 1);
  Must(later.Start(OnLogDamage::kRefuse));
  const Catalog catalog(rows);
  for (const bool pinned : {true, false, true}) {
    Must(Checkpoints(catalog, later).SetPinned(*CheckpointName::Parse("r/1"), pinned));
    ASSERT_OK(later.Maintain());
  }
  EXPECT_THAT(server_.client().Delete("r/1"), Fails(Reason::kReadOnly, "another server"));
  EXPECT_THAT(server_.store().ledger.Health(), Fails(Reason::kReadOnly, "another server"));
  EXPECT_TRUE(server_.store().ledger.replaced());
}

TEST_F(Logged, ARetriedDeletionDoesNotDeleteTheNextCheckpointOfThatName) {
  const CheckpointName name = *CheckpointName::Parse("r/1");
  Save("r/1");
  ASSERT_OK(server_.store().checkpoints.Delete(name, 77));
  Save("r/1");
  server_.Restart();
  EXPECT_OK(server_.store().checkpoints.Delete(name, 77));
  EXPECT_THAT(Names(), ElementsAre("r/1"));
}

TEST_F(Logged, RetentionKeepsWhatAnyRuleKeeps) {
  Retain({.keep_every_steps = 100,
          .keep_best = 1,
          .best_label = "loss",
          .keep_within = absl::Hours(1)});
  Save("r/100", "3");
  Save("r/110", "1.5e0");
  Save("r/120", "nan");
  Save("r/130", "2");
  server_.clock().Skip(absl::Hours(2));
  Save("r/140", "9");
  Save("r/150", "");
  EXPECT_THAT(Names(), ElementsAre("r/100", "r/110", "r/140", "r/150"));
}

TEST_F(Logged, RetentionFollowsCommitOrderAndSparesTheLatest) {
  Save("r/900");
  Save("r/801");
  Retain({.keep_every_steps = 7});
  EXPECT_THAT(Names(), ElementsAre("r/801"));
}

TEST_F(Logged, AMisspeltLabelCostsNoCheckpoint) {
  Save("r/1", "1");
  Save("r/2", "2");
  Retain({.keep_best = 1, .best_label = "los"});
  EXPECT_THAT(Names(), ElementsAre("r/1", "r/2"));
}

}  // namespace
}  // namespace shardkeep
