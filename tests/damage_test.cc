// Flips bits in, cuts short and removes every kind of stored file.
#include <filesystem>
#include <fstream>

#include "server/storage/record.h"
#include "server/store/store.h"
#include "server/store/verify.h"
#include "tests/support/checks.h"
#include "tests/support/test_server.h"

namespace shardkeep::server {
namespace {

using absl::StatusCode;
using testing::ElementsAre;
using testing::Field;
using testing::IsEmpty;
using testing::SizeIs;
using Rebuild = StoreOptions::Rebuild;

// A store with every kind of file, and with log records that only the log has.
struct Specimen {
  Specimen() {
    SimulatedDisk live;
    TestServer server(live, {.store = {.records_per_snapshot = 3}});
    const auto save = [&](const std::string& name, const std::vector<uint64_t>& seeds) {
      Must(server.Save(name, states[name] = NoisyState(seeds, 100)));
    };
    save("run/gone", {1, 2, 3});
    save("run/a", {1, 4, 5});
    EXPECT_OK(server.store().ledger.Maintain());
    states.erase("run/gone");
    EXPECT_OK(server.client().Delete("run/gone"));
    server.CollectAll();
    EXPECT_OK(server.store().ledger.Maintain());
    save("run/b", {1, 4, 6});
    Must(server.admin().SetPinned("run/a", true));
    disk = live.AfterKill();
  }

  States states;
  std::unique_ptr<SimulatedDisk> disk;
};

// Whatever was done to `path`: right data, or an error that says what is lost.
void ExpectRightOrRefused(SimulatedDisk& disk, const std::string& path, const States& states) {
  const bool in_catalog = path.find("/catalog/") != std::string::npos;
  const std::unique_ptr<SimulatedDisk> spare = disk.AfterKill();
  if (in_catalog) {
    EXPECT_EQ(Must(ReadAll(*Must(OpenedDisk::Open(*spare, {.rebuild = Rebuild::kYes})).store)),
              states);
  }
  const absl::StatusOr<OpenedDisk> opened = OpenedDisk::Open(disk, {.lease = absl::ZeroDuration()});
  const absl::StatusOr<std::vector<std::string>> names =
      opened.ok() ? AllNames(*opened->store) : opened.status();
  if (!names.ok()) {
    EXPECT_THAT(names, Fails(Reason::kDamaged, "shardkeep-server rebuild"));
    return;
  }
  Store& store = *opened->store;
  ASSERT_THAT(*names, ElementsAre("run/a", "run/b"));
  store.collector->Collect(Collector::Reach::kEverything, false, FullSpeed).IgnoreError();
  for (const auto& [name, state] : states) {
    const absl::StatusOr<State> read = ReadState(store, name);
    if (read.ok()) {
      EXPECT_EQ(*read, state);
    } else {
      EXPECT_THAT(read, Fails(Reason::kDamaged, ""));
    }
    if (in_catalog) continue;
    const std::array scope = {Must(store.catalog.Get(*CheckpointName::Parse(name)))};
    const std::vector<v1::Damage> found = Must(FindDamage(store, scope, FullSpeed));
    EXPECT_EQ(std::ranges::count(found, name, &v1::Damage::name), read.ok() ? 0 : 1);
  }
}

TEST(Damage, GivesRightDataOrAnError) {
  const Specimen specimen;
  ForSeeds(1, [&](Random& random) {
    for (const auto& [path, contents] : specimen.disk->Files()) {
      if (contents.empty() || path.ends_with("ballast")) continue;
      const int64_t size = std::ssize(contents);
      // Each field of the trailer, and then anywhere.
      std::vector<int64_t> places = {0, size - 1, size - 17, size - 20, size - 26, size - 34};
      for (int i = 0; i < 12; ++i) places.push_back(random.Between(0, size - 1));
      for (const int64_t place : places) {
        if (place < 0) continue;
        SCOPED_TRACE(fmt::format("byte {} of {}", place, path));
        std::string flipped = contents;
        flipped[place] ^= static_cast<char>(1 << random.Between(0, 7));
        for (const std::string& damaged : {flipped, contents.substr(0, place)}) {
          const std::unique_ptr<SimulatedDisk> disk = specimen.disk->AfterKill();
          disk->Tamper(path, damaged);
          ExpectRightOrRefused(*disk, path, specimen.states);
        }
      }
    }
  });
}

TEST(Damage, ALostFileGivesRightDataOrAnError) {
  const Specimen specimen;
  for (const auto& [path, contents] : specimen.disk->Files()) {
    SCOPED_TRACE(path);
    const std::unique_ptr<SimulatedDisk> disk = specimen.disk->AfterKill();
    ASSERT_OK(disk->Remove(path));
    ExpectRightOrRefused(*disk, path, specimen.states);
  }
}

TEST(Damage, AnUnreadableBlobIsDamageLikeAnyOther) {
  const Specimen specimen;
  for (const auto& [path, contents] : specimen.disk->Files()) {
    if (path.find("/catalog/") != std::string::npos) continue;
    SCOPED_TRACE(path);
    const std::unique_ptr<SimulatedDisk> disk = specimen.disk->AfterKill();
    disk->MakeUnreadable(path);
    ExpectRightOrRefused(*disk, path, specimen.states);
  }
}

TEST(Damage, PacksWithoutALogNeverStartAsAnEmptyStore) {
  const Specimen specimen;
  for (const auto& [path, contents] : specimen.disk->Files()) {
    if (path.find("/packs/") == std::string::npos) ASSERT_OK(specimen.disk->Remove(path));
  }
  EXPECT_THAT(OpenedDisk::Open(*specimen.disk), Fails(Reason::kDamaged, "no log"));
}

TEST(Damage, SalvageKeepsWhatItCanAndNeverCollects) {
  const Specimen specimen;
  const std::vector<FileInfo> log = Must(specimen.disk->List("/simulated/log"));
  specimen.disk->Tamper("/simulated/log/" + log[log.size() - 2].name, "the commit of run/b");
  EXPECT_THAT(OpenedDisk::Open(*specimen.disk), Fails(Reason::kDamaged, "--salvage"));
  Must(OpenedDisk::Open(*specimen.disk, {.rebuild = Rebuild::kSalvage}));
  TestServer server(*specimen.disk);
  EXPECT_EQ(Must(ReadAll(server.store())), (States{*specimen.states.find("run/a")}));
  server.clock().Skip(absl::Hours(1));
  EXPECT_THAT(server.admin().Collect(), Fails(StatusCode::kFailedPrecondition, "salvaged"));
}

TEST(Damage, ANewerFormatIsRefused) {
  const Specimen specimen;
  const std::string last = Must(specimen.disk->List("/simulated/log")).back().name;
  specimen.disk->Tamper("/simulated/log/" + last,
                        SealRecord(RecordKind::kLog, "", kFormatVersion + 1));
  for (const Rebuild rebuild : {Rebuild::kNo, Rebuild::kSalvage}) {
    EXPECT_THAT(OpenedDisk::Open(*specimen.disk, {.rebuild = rebuild}),
                Fails(StatusCode::kUnimplemented, "upgrade"));
  }
}

class RottenPiece : public testing::Test {
 protected:
  RottenPiece() {
    Must(server_.Save("run/a", NoisyState({1, 2})));
    Must(server_.Save("run/b", state_));
    Must(server_.Save("other/a", state_));
    const std::string rotten = Noise(1).bytes;
    for (auto [path, contents] : disk_.Files()) {
      const size_t at = contents.find(rotten);
      if (at == std::string::npos || contents.find(Noise(2).bytes) == std::string::npos) continue;
      contents[at + 7] ^= 4;
      disk_.Tamper(path, contents);
    }
  }

  void ExpectNextSaveIsSound() {
    EXPECT_EQ(Must(server_.admin().Status()).damaged_pieces, 1);
    EXPECT_EQ(Must(server_.Save("run/c", state_)).sent_bytes, 1000);
    EXPECT_EQ(Must(server_.Read("run/c")), state_);
  }

  const State state_ = NoisyState({1, 3});
  SimulatedDisk disk_;
  TestServer server_{disk_};
};

TEST_F(RottenPiece, FailsALoadByItsKey) {
  const absl::Status status = server_.Read("run/b").status();
  EXPECT_THAT(status, Fails(Reason::kDamaged, "run/b: 't0' fails its checksum"));
  EXPECT_THAT(GetErrorInfo(status).keys, ElementsAre("t0"));
  ExpectNextSaveIsSound();
}

TEST_F(RottenPiece, HasItsPackReadOnceHoweverManyMeetIt) {
  OnRanks(8, [&](int) {
    for (int i = 0; i < 3; ++i) EXPECT_THAT(server_.Read("run/a"), Fails(Reason::kDamaged, "'t0'"));
    return absl::OkStatus();
  });
  EXPECT_EQ(server_.store().metrics->verified_bytes, 2000);
}

TEST(RottenPieces, OneThatRotsLaterInTheSamePackIsRecordedToo) {
  SimulatedDisk disk;
  TestServer server(disk);
  Must(server.Save("run/a", NoisyState({1, 2})));
  const std::string pack = "/simulated/packs/" + Must(disk.List("/simulated/packs"))[0].name;
  for (const int damaged : {1, 2}) {
    std::string contents = disk.Files().at(pack);
    contents[2007 - 1000 * damaged] ^= 4;
    disk.Tamper(pack, contents);
    EXPECT_THAT(server.Read("run/a"), Fails(Reason::kDamaged, "fails its checksum"));
    EXPECT_EQ(Must(server.admin().Status()).damaged_pieces, damaged);
  }
}

TEST_F(RottenPiece, IsTracedToEveryCheckpointThatSharesIt) {
  EXPECT_THAT(Must(server_.admin().Verify("other")).damage, IsEmpty());
  const std::vector<Damage> damage = Must(server_.admin().Verify("run/b")).damage;
  EXPECT_THAT(damage, ElementsAre(Field(&Damage::name, "run/a"), Field(&Damage::name, "run/b")));
  EXPECT_THAT(damage, Each(Field(&Damage::keys, ElementsAre("t0"))));
  ExpectNextSaveIsSound();
}

TEST_F(RottenPiece, IsFoundByTheScrub) {
  EXPECT_OK(Scrub(server_.store(), FullSpeed));
  server_.Restart();
  ExpectNextSaveIsSound();
}

TEST_F(RottenPiece, FoundInTheMiddleOfASaveIsSentAfterAll) {
  std::vector<SaveEntry> entries = Whole(state_);
  entries[1].shards[0].fetch = [&](const Box&, std::span<std::byte> out) {
    std::ranges::copy(AsBytes(state_.at("t1").bytes), out.begin());
    return server_.admin().Verify("run").status();
  };
  EXPECT_EQ(Must(server_.client().Save("run/c", entries)).sent_bytes, 1000);
  EXPECT_EQ(Must(server_.Read("run/c")), state_);
}

TEST(RottenDeadPiece, IsForgottenEvenInAPackThatIsMostlyLive) {
  SimulatedDisk disk;
  TestServer server(disk);
  const State state = NoisyState({1, 2, 3, 4, 5, 6, 7, 8});
  Must(server.Save("run/a", state));
  const std::string pack = "/simulated/packs/" + Must(disk.List("/simulated/packs"))[0].name;
  std::string contents = disk.Files().at(pack);
  contents[7] ^= 4;
  disk.Tamper(pack, contents);
  EXPECT_THAT(Must(server.admin().Verify("run")).damage, SizeIs(1));
  Must(server.Save("run/b", state));
  ASSERT_OK(server.client().Delete("run/a"));
  server.CollectAll();
  EXPECT_EQ(Must(server.admin().Status()).damaged_pieces, 0);
  EXPECT_EQ(Must(server.Read("run/b")), state);
}

// The parameter says whether there is a direct channel.
using RottenLargePiece = testing::TestWithParam<bool>;
INSTANTIATE_TEST_SUITE_P(Each, RottenLargePiece, testing::Bool());

TEST_P(RottenLargePiece, FailsAFirstReadAndACachedOne) {
  TestServer server({.listen = {.same_host = false, .direct = GetParam()}});
  const State state = NoisyState({1, 2, 3}, kPieceBytes - 1);
  Must(server.Save("run/a", state));
  const std::filesystem::directory_iterator pack(server.directory() + "/packs");
  std::fstream(pack->path())
      .seekp(kPieceBytes + 7)
      .put(static_cast<char>(~state.at("t1").bytes[8]));
  for (int reads = 0; reads < 2; ++reads) {
    EXPECT_THAT(server.Read("run/a"), Fails(Reason::kDamaged, "'t1' fails its checksum"));
  }
}

TEST(LostPack, IsNoticedByTheNextSave) {
  SimulatedDisk disk;
  TestServer server(disk);
  const State state = NoisyState({1, 2});
  Must(server.Save("run/a", state));
  ASSERT_OK(disk.Remove("/simulated/packs/" + Must(disk.List("/simulated/packs"))[0].name));
  EXPECT_EQ(Must(server.Save("run/b", state)).sent_bytes, 2000);
  EXPECT_EQ(Must(server.Read("run/b")), state);
  EXPECT_THAT(server.Read("run/a"), Fails(Reason::kDamaged, "'t0'"));
}

}  // namespace
}  // namespace shardkeep::server
