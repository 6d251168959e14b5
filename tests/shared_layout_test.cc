// A large layout is stored once, and is looked after as long as any checkpoint has it.
#include "server/store/store.h"
#include "tests/support/checks.h"
#include "tests/support/test_server.h"

namespace shardkeep::server {
namespace {

using testing::IsEmpty;
using testing::Not;
using testing::SizeIs;

constexpr int kKeys = 400;

// Its keys make its layout large.
State WideState(uint64_t seed, int keys = kKeys) {
  State state;
  for (int i = 0; i < keys; ++i)
    state[std::string(1000, 'k') + std::to_string(i)] = Noise(seed * kKeys + i, 8);
  return state;
}

class SharedLayout : public testing::Test {
 protected:
  PieceId LayoutOf(const std::string& name, int copy = 0) {
    const OpenedCheckpoint opened =
        Must(server_.store().contents.Open(*CheckpointName::Parse(name)));
    return opened.manifest->stored_layout().copies.at(copy)[0].id;
  }
  void Rot(const std::string& name, int copy) {
    const std::string path =
        "/simulated/" +
        Must(server_.store().contents.packs().Get("run", LayoutOf(name, copy).origin))->name();
    std::string bytes = disk_.Files().at(path);
    bytes[10] ^= 1;
    disk_.Tamper(path, bytes);
  }

  SimulatedDisk disk_;
  TestServer server_{disk_};
};

TEST_F(SharedLayout, IsWrittenAgainOnlyWhenItChanges) {
  Must(server_.Save("run/1", WideState(1)));
  server_.Restart();
  Must(server_.Save("run/2", WideState(2)));
  Must(server_.Save("run/3", WideState(2, kKeys + 1)));
  EXPECT_EQ(LayoutOf("run/1"), LayoutOf("run/2"));
  EXPECT_NE(LayoutOf("run/2"), LayoutOf("run/3"));
  for (const FileInfo& manifest : Must(server_.store().blobs->List("manifests"))) {
    EXPECT_LT(manifest.size_bytes, 30 * kKeys);
  }
}

TEST_F(SharedLayout, OutlivesTheCheckpointThatWroteItAndGoesWithTheLast) {
  State state = WideState(1);
  for (int step = 1; step <= 8; ++step) {
    for (int i = 40 * step; i < 40 * step + 40; ++i)
      std::next(state.begin(), i)->second = Noise(1000 + i, 8);
    Must(server_.Save(fmt::format("run/{}", step), state));
    if (step > 1) ASSERT_OK(server_.client().Delete(fmt::format("run/{}", step - 1)));
    server_.CollectAll();
  }
  const PackId origin = LayoutOf("run/8").origin;
  EXPECT_NE(Must(server_.store().catalog.HomeOf(origin)), origin) << "merging has moved it";
  const std::unique_ptr<SimulatedDisk> copy = disk_.AfterPowerLoss(0);
  EXPECT_EQ(Must(TestServer(*copy).Read("run/8")), state);

  ASSERT_OK(server_.client().Delete("run/8"));
  server_.CollectAll();
  EXPECT_EQ(server_.PackBytes(), 0);
}

TEST_F(SharedLayout, OutlastsDamageToEitherCopyWhichIsThenReplaced) {
  for (const int copy : {0, 1}) {
    const std::string old_name = fmt::format("run/old{}", copy);
    const std::string new_name = fmt::format("run/new{}", copy);
    Must(server_.Save(old_name, WideState(1)));
    Rot(old_name, copy);
    server_.Restart();
    EXPECT_EQ(Must(server_.Read(old_name)), WideState(1));
    Must(server_.Save(new_name, WideState(1)));
    EXPECT_THAT(Must(server_.admin().Verify(new_name)).damage, IsEmpty());
    EXPECT_THAT(Must(server_.admin().Verify(old_name)).damage, Not(IsEmpty()));
  }
}

TEST_F(SharedLayout, ThatIsLostIsNotPassedOnEvenWhileItIsCached) {
  Must(server_.Save("run/1", WideState(2)));
  Must(server_.Save("run/2", WideState(1)));
  for (const int copy : {0, 1}) Rot("run/1", copy);
  EXPECT_EQ(Must(server_.Save("run/3", WideState(1))).sent_bytes, 0);
  server_.Restart();
  EXPECT_EQ(Must(server_.Read("run/3")), WideState(1));
  EXPECT_THAT(server_.Read("run/1"), Fails(Reason::kDamaged, "its layout"));
  EXPECT_THAT(Must(server_.admin().Verify("")).damage, SizeIs(2));
}

}  // namespace
}  // namespace shardkeep::server
