// The log as the one commit point: fencing, snapshots, retries and retention.
#include "server/store/store.h"
#include "tests/support/checks.h"
#include "tests/support/test_server.h"

namespace shardkeep::server {
namespace {

using testing::ElementsAre;

class Logged : public testing::Test {
 protected:
  void Save(const std::string& name, const std::string& loss = "") {
    Must(server_.Save(name, NoisyState({1}), {.labels = {{"loss", loss}}}));
  }
  std::vector<std::string> Names() { return Must(AllNames(server_.store())); }
  void Retain(const Retention& policy) { Must(server_.admin().SetRetention("r", policy)); }

  // Another server's catalog.
  Rows& EmptyRows() const {
    Rows& rows = *elsewhere_.store->rows;
    RowChanges emptied;
    EXPECT_OK(rows.Scan("", "", [&](std::string_view key, std::string_view) {
      return emptied.emplace(key, std::nullopt).second;
    }));
    EXPECT_OK(rows.Write(emptied));
    return rows;
  }

  SimulatedDisk other_disk_;
  const OpenedDisk elsewhere_ = Must(OpenedDisk::Open(other_disk_));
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
  Rows& rows = EmptyRows();
  Ledger later(*server_.store().blobs, rows, Clock::Real(), 1);
  Must(later.Start(OnLogDamage::kRefuse));
  const Catalog catalog(rows);
  Followers followers;
  for (const bool pinned : {true, false, true}) {
    Must(Checkpoints(catalog, later, followers).SetPinned(*CheckpointName::Parse("r/1"), pinned));
    ASSERT_OK(later.Maintain());
  }
  const auto is_fenced = Fails(absl::StatusCode::kUnavailable, "another server");
  EXPECT_THAT(server_.store().checkpoints.Delete(*CheckpointName::Parse("r/1"), 1), is_fenced);
  EXPECT_THAT(server_.store().collector->Collect(Collector::Reach::kEverything, false, FullSpeed),
              is_fenced);
  EXPECT_THAT(Names(), ElementsAre("r/1"));
}

// Runs a task just before the next blob is created.
class Interrupted final : public BlobStore {
 public:
  explicit Interrupted(BlobStore& blobs) : blobs_(blobs) {}

  absl::StatusOr<std::unique_ptr<BlobWriter>> Create(const std::string& name,
                                                     Reserve reserve) override {
    std::exchange(meanwhile, [] {})();
    return blobs_.Create(name, reserve);
  }
  absl::StatusOr<std::unique_ptr<ReadableFile>> Open(const std::string& name) override {
    return blobs_.Open(name);
  }
  absl::StatusOr<std::vector<FileInfo>> List(std::string_view folder) override {
    return blobs_.List(folder);
  }
  absl::Status Delete(const std::string& name) override { return blobs_.Delete(name); }
  absl::StatusOr<Space> GetSpace() override { return blobs_.GetSpace(); }
  absl::Status Health() override { return blobs_.Health(); }
  const Waits& waits() const override { return blobs_.waits(); }
  int64_t pack_bytes() const override { return blobs_.pack_bytes(); }

  std::function<void()> meanwhile = [] {};

 private:
  BlobStore& blobs_;
};

TEST_F(Logged, AServerThatPausesAsItStartsDoesNotForkTheLog) {
  Interrupted blobs(*server_.store().blobs);
  blobs.meanwhile = [&] {
    for (int step = 0; step < 20; ++step) {
      Save(fmt::format("r/{}", step));
      ASSERT_OK(server_.store().ledger.Maintain());
    }
  };
  Ledger later(blobs, EmptyRows(), Clock::Real(), 1000);
  Must(later.Start(OnLogDamage::kRefuse));
  EXPECT_EQ(Must(elsewhere_.store->catalog.Applied()).checkpoints(), 20);
  EXPECT_FALSE(server_.store().ledger.CheckNotReplaced().ok());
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
}  // namespace shardkeep::server
