// Collection beside live traffic: it frees everything that is dead, and nothing else.
#include <future>
#include <latch>
#include <set>

#include "server/store/store.h"
#include "tests/support/checks.h"
#include "tests/support/test_server.h"

namespace shardkeep::server {
namespace {

using absl::StatusCode;

// Any checkpoint's label says what it must hold. States share many of their pieces.
State StateFor(const std::string& label) {
  Random random(std::stoull(label));
  std::vector<uint64_t> seeds(6);
  for (size_t i = 0; i < seeds.size(); ++i) seeds[i] = i < 3 ? random.Between(0, 1) : random.Next();
  return NoisyState(seeds, 3000);
}

void ExpectExact(Checkpoint& checkpoint) {
  const absl::StatusOr<State> state = ReadState(checkpoint);
  ASSERT_OK(state);
  EXPECT_EQ(*state, StateFor(checkpoint.info().labels.at("state"))) << checkpoint.info().name;
}

// Races with other users on the shared runs, and knows exactly what its own run holds.
class User {
 public:
  User(TestServer& server, int number, uint64_t seed)
      : client_(server.client()),
        admin_(server.admin()),
        own_run_(fmt::format("p/own{}", number)),
        random_(seed) {}

  void Act() {
    const bool own = random_.OneIn(3);
    const std::string run = own ? own_run_ : fmt::format("p/shared{}", random_.Between(0, 1));
    const std::string name = fmt::format("{}/{}", run, random_.Between(0, 4));
    const int64_t choice = random_.Between(0, 11);
    if (choice < 4) return Save(name, own);
    if (choice < 7) return Load(random_.OneIn(3) ? run + "/latest" : name);
    if (choice < 8) return Copy(name, own);
    if (choice < 10) {
      const absl::Status deleted = client_.Delete(name);
      Tolerate(deleted, {StatusCode::kNotFound});
      if (own) EXPECT_EQ(deleted.ok(), own_.erase(name) == 1);
    } else if (choice == 10 || own) {
      EXPECT_OK(admin_.Collect());
    } else {
      EXPECT_OK(admin_.SetRetention(run, {.keep_last = static_cast<int>(random_.Between(0, 3))}));
    }
  }

  void Finish() {
    if (held_) ExpectExact(*std::exchange(held_, nullptr));
    std::map<std::string, std::string> listed;
    for (const CheckpointInfo& info : Must(client_.List(own_run_))) {
      listed[info.name] = info.labels.at("state");
    }
    EXPECT_EQ(listed, own_);
  }

 private:
  static void Tolerate(const absl::Status& status, const std::set<StatusCode>& races) {
    EXPECT_TRUE(status.ok() || races.contains(status.code())) << status;
  }

  void Save(const std::string& name, bool own) {
    const std::string label = std::to_string(random_.Next());
    const State state = StateFor(label);
    const int world_size = random_.OneIn(3) ? 2 : 1;
    const bool overwrite = !random_.OneIn(4);
    const std::vector<absl::Status> statuses = OnRanks(world_size, [&](int rank) {
      const SaveOptions options{.member = {label, "", rank, world_size},
                                .overwrite = overwrite,
                                .labels = {{"state", label}}};
      return client_.Save(name, RowsOf(state, rank, world_size), options).status();
    });
    EXPECT_EQ(statuses.front(), statuses.back());
    Tolerate(statuses[0], {StatusCode::kAlreadyExists, StatusCode::kAborted});
    if (!own) return;
    EXPECT_EQ(statuses[0].ok(), overwrite || !own_.contains(name));
    if (statuses[0].ok()) own_[name] = label;
  }

  // What is opened now is read only at the next load, whatever has happened to it by then.
  void Load(const std::string& name) {
    if (held_) ExpectExact(*std::exchange(held_, nullptr));
    absl::StatusOr<std::unique_ptr<Checkpoint>> opened = client_.Open(name);
    Tolerate(opened.status(), {StatusCode::kNotFound});
    if (opened.ok()) held_ = *std::move(opened);
  }

  void Copy(const std::string& name, bool own) {
    const absl::StatusOr<CheckpointInfo> copy = admin_.Copy("p/shared0/latest", name, true);
    Tolerate(copy.status(), {StatusCode::kNotFound});
    if (own && copy.ok()) own_[name] = copy->labels.at("state");
  }

  const Client& client_;
  const Admin admin_;
  const std::string own_run_;
  Random random_;
  std::map<std::string, std::string> own_;
  std::unique_ptr<Checkpoint> held_;
};

TEST(Space, ConcurrentUseMatchesTheModelAndLeavesNothingBehind) {
  ForSeeds(3, [](Random& random) {
    SimulatedDisk disk;
    TestServer server(disk, {.store = {.cache_bytes = 20'000, .records_per_snapshot = 20}});
    const uint64_t seed = random.Next();
    OnRanks(6, [&](int number) {
      User user(server, number, seed + number);
      for (int i = 0; i < 120; ++i) {
        user.Act();
        if (number == 0 && i % 20 == 0) EXPECT_OK(server.store().ledger.Maintain());
      }
      user.Finish();
      return absl::OkStatus();
    });
    EXPECT_GT(server.store().metrics->compacted_bytes, 0);
    server.Restart();
    server.CollectAll();
    for (const std::string& name : Must(AllNames(server.store()))) {
      ExpectExact(*Must(server.client().Open(name)));
      EXPECT_OK(server.client().Delete(name));
    }
    server.CollectAll();
    EXPECT_EQ(server.PackBytes(), 0);
    EXPECT_THAT(Must(server.store().blobs->List("manifests")), testing::IsEmpty());
    EXPECT_EQ(Must(server.admin().Status()).pack_bytes, 0);
  });
}

TEST(Space, KeepLastThreeStaysNearTheLiveBytesOver200Saves) {
  constexpr int64_t kTensorBytes = 64 * kKiB;
  TestServer server;
  ASSERT_OK(server.admin().SetRetention("run", {.keep_last = 3}));
  Random random(1);
  std::vector<std::vector<uint64_t>> history = {std::vector<uint64_t>(24)};
  std::iota(history[0].begin(), history[0].end(), 0);
  double worst = 0;
  for (int step = 1; step <= 200; ++step) {
    // Some tensors change at every step and some hardly ever, so packs die slowly.
    std::vector<uint64_t> seeds = history.back();
    for (int i = 0; i < std::ssize(seeds); ++i) {
      if (random.OneIn(1 + 2 * i)) seeds[i] = random.Next();
    }
    history.push_back(seeds);
    ASSERT_OK(server.Save(fmt::format("run/{}", step), NoisyState(seeds, kTensorBytes)));
    if (step % 10 != 0) continue;
    Must(server.admin().Collect());
    std::set<uint64_t> live;
    for (int i = step - 2; i <= step; ++i) live.insert(history[i].begin(), history[i].end());
    worst = std::max(worst, 1.0 * server.PackBytes() / (std::ssize(live) * kTensorBytes));
    EXPECT_EQ(Must(server.Read("run/latest")), NoisyState(seeds, kTensorBytes));
  }
  RecordProperty("worst_ratio", std::to_string(worst));
  EXPECT_LE(worst, 1.3);
}

TEST(Space, SavesThatChangeLittleLeaveFewPacks) {
  for (const int keep_last : {0, 2}) {
    SimulatedDisk disk;
    TestServer server(disk);
    ASSERT_OK(server.admin().SetRetention("run", {.keep_last = keep_last}));
    std::vector<uint64_t> seeds(100);
    std::iota(seeds.begin(), seeds.end(), 0);
    States saved;
    for (int step = 0; step < 60; ++step) {
      seeds[step] += 100;
      const std::string name = fmt::format("run/{}", step);
      Must(server.Save(name, saved[name] = NoisyState(seeds)));
      if (step % 7 == 0) Must(server.admin().Collect());
    }
    // The background does the rest unasked.
    while (Must(server.store().catalog.AllPacks()).size() > 4)
      absl::SleepFor(absl::Milliseconds(10));
    server.Restart();
    for (const auto& [name, state] : Must(ReadAll(server.store()))) EXPECT_EQ(state, saved[name]);
    EXPECT_EQ(Must(server.client().List("run")).size(), keep_last == 0 ? 60 : 2);
    server.CollectAll();
    EXPECT_EQ(server.CollectAll().moved_bytes, 0);
  }
}

TEST(Space, CompactionPastItsTurnIsLeftToTheNextCollection) {
  SimulatedDisk disk;
  {
    TestServer server(disk);
    Must(server.Save("one/a", NoisyState({1, 2})));
    Must(server.Save("two/a", NoisyState({1, 2})));
    Must(server.Save("one/b", NoisyState({1, 3})));
    Must(server.Save("two/b", NoisyState({1, 3})));
  }
  const OpenedDisk opened = Must(OpenedDisk::Open(disk, {.lease = absl::ZeroDuration()}));
  for (const char* name : {"one/a", "two/a"}) {
    ASSERT_OK(opened.store->checkpoints.Delete(*CheckpointName::Parse(name), 0));
  }
  for (const int64_t moved_bytes : {1000, 1000, 0}) {
    const Collection done = Must(opened.store->collector->Collect(
        Collector::Reach::kRecent, /*dry_run=*/false, FullSpeed, absl::ZeroDuration()));
    EXPECT_EQ(done.moved_bytes, moved_bytes);
  }
}

class Leasing : public testing::Test {
 protected:
  Leasing() { Must(server_.Save("run/a", state_)); }

  // Saves `state_`, running `meanwhile` after the server has said what it holds already.
  absl::StatusOr<SaveResult> SaveInterrupted(const std::function<absl::Status()>& meanwhile) {
    std::vector<SaveEntry> entries = Whole(state_);
    entries.back().shards[0].fetch = [&](const Box&, std::span<std::byte> out) {
      std::ranges::copy(AsBytes(state_.rbegin()->second.bytes), out.begin());
      return meanwhile();
    };
    return server_.client().Save("run/b", entries, {.call = {.timeout = absl::Hours(1)}});
  }

  const State state_ = NoisyState({1, 2, 3});
  SimulatedDisk disk_;
  TestServer server_{disk_};
};

TEST_F(Leasing, ALoadSurvivesTheDeletionOfItsCheckpoint) {
  std::unique_ptr<Checkpoint> opened = Must(server_.client().Open("run/a"));
  ASSERT_OK(server_.client().Delete("run/a"));
  server_.CollectAll();
  EXPECT_EQ(Must(ReadState(*opened)), state_);
  opened = nullptr;
  Must(server_.admin().Collect());
  EXPECT_EQ(server_.PackBytes(), 0);
}

TEST_F(Leasing, ALoadSurvivesItsDeletionAndARestart) {
  const std::unique_ptr<Checkpoint> opened = Must(server_.client().Open("run/a"));
  ASSERT_OK(server_.client().Delete("run/a"));
  server_.Restart();
  EXPECT_GT(Must(server_.admin().Collect()).wait, absl::ZeroDuration());
  EXPECT_EQ(Must(ReadState(*opened)), state_);
}

TEST_F(Leasing, ASaveSurvivesTheDeletionOfWhatItReuses) {
  const SaveResult saved = Must(SaveInterrupted([&] {
    RETURN_IF_ERROR(server_.client().Delete("run/a"));
    server_.CollectAll();
    return absl::OkStatus();
  }));
  EXPECT_EQ(saved.sent_bytes, 0);
  server_.CollectAll();
  EXPECT_EQ(Must(server_.Read("run/b")), state_);
}

TEST_F(Leasing, AnAbandonedSaveIsReclaimed) {
  const int64_t before = server_.PackBytes();
  const State state = NoisyState({4, 5});
  const std::vector<absl::Status> statuses = OnRanks(2, [&](int rank) {
    std::vector<SaveEntry> entries = RowsOf(state, rank, 2);
    if (rank == 1) {
      entries[0].shards[0].fetch = [&](const Box&, std::span<std::byte>) {
        while (server_.PackBytes() == before) absl::SleepFor(absl::Milliseconds(2));
        return absl::InternalError("out of memory");
      };
    }
    return server_.client().Save("run/b", entries, {.member = {"job", "", rank, 2}}).status();
  });
  EXPECT_THAT(statuses[0], Fails(Reason::kRankFailed, "out of memory"));
  EXPECT_GT(Must(server_.admin().Collect(/*dry_run=*/true)).freed_bytes, 0);
  EXPECT_GT(server_.PackBytes(), before);
  server_.CollectAll();
  EXPECT_EQ(server_.PackBytes(), before);
}

TEST_F(Leasing, ALeaseThatBeginsWhileItsManifestIsBeingCondemnedProtectsNothing) {
  const ManifestId id = Must(server_.store().contents.Open(*CheckpointName::Parse("run/a"))).id;
  Must(server_.Save("other/a", state_));
  std::latch logging(1);
  std::latch go_on(1);
  ASSERT_OK(server_.client().Delete("run/a"));
  std::jthread condemner([&] {
    EXPECT_OK(server_.store().ledger.Append(Reserve::kMayUse, [&](v1::LogRecord& record) {
      if (server_.store().leases.Claim(id)) record.mutable_condemn()->add_manifest_ids(Number(id));
      logging.count_down();
      go_on.wait();
      return absl::OkStatus();
    }));
  });
  logging.wait();
  auto late = std::async(std::launch::async,
                         [&] { return server_.store().contents.Open("run", id).status(); });
  EXPECT_EQ(Must(server_.Read("other/a")), state_);  // It does not wait for the log.
  late.wait_for(std::chrono::milliseconds(50));
  go_on.count_down();
  EXPECT_THAT(late.get(), Fails(StatusCode::kNotFound, "collected"));
}

TEST_F(Leasing, TheBackgroundCollectsUnasked) {
  ASSERT_OK(server_.client().Delete("run/a"));
  while (server_.PackBytes() > 0) absl::SleepFor(absl::Milliseconds(10));
  EXPECT_THAT(Must(server_.store().catalog.AllPacks()), testing::IsEmpty());
}

}  // namespace
}  // namespace shardkeep::server
