// A trainer's versions on their way to readers, through the C++ client.

#include "common/limits.h"
#include "server/store/store.h"
#include "tests/support/checks.h"
#include "tests/support/test_server.h"

namespace shardkeep::server {
namespace {

void Drift(State& state, Random& random) {
  for (auto& [key, tensor] : state) {
    for (int i = 0; i < 100; ++i) tensor.bytes[random.Next() % tensor.bytes.size()] ^= 1;
  }
}

std::vector<LoadTarget> TargetsIn(State& state) {
  std::vector<LoadTarget> targets;
  for (auto& [key, it] : state) {
    targets.push_back({key, it.dtype, it.shape, Box::Whole(it.shape), it.bytes.data()});
  }
  return targets;
}

TEST(Publishing, AFollowerGetsEveryVersionAsDifferences) {
  const TestServer server;
  Random random(1);
  State trained = NoisyState({1, 2}, 3 * kMiB);
  Must(server.Save("run/0", trained, {.delta = true}));
  State held = trained;
  std::string since = "run/0";
  const std::unique_ptr<Follower> follower = Must(server.client().Follow("run", {.after = since}));
  for (int step = 1; step < 4; ++step) {
    Drift(trained, random);
    EXPECT_LT(Must(server.Save(fmt::format("run/{}", step), trained, {.delta = true})).sent_bytes,
              4 * kKiB);
    const std::string name = Must(follower->Next()).value_or(CheckpointInfo()).name;
    const auto opened = Must(server.client().Open(name, {.since = std::exchange(since, name)}));
    EXPECT_LT(Must(opened->Load(TargetsIn(held))).received_bytes, 4 * kKiB);
    EXPECT_TRUE(held == trained);
  }
  EXPECT_FALSE(Must(follower->Next(absl::ZeroDuration())));
}

TEST(Publishing, CompactionMayMoveTheBaseAtAnyTime) {
  TestServer server;
  Random random(1);
  State trained = NoisyState({1, 2, 3, 4}, 100 * kKiB);
  Must(server.admin().SetRetention("run", {.keep_last = 2}));
  Must(server.Save("run/0", trained, {.delta = true}));
  State held = trained;
  for (int step = 1; step < 12; ++step) {
    trained[fmt::format("t{}", random.Between(0, 3))].bytes[step] ^= 1;
    const std::string name = fmt::format("run/{}", step);
    EXPECT_LT(Must(server.Save(name, trained, {.delta = true})).sent_bytes, kKiB);
    const auto opened =
        Must(server.client().Open(name, {.since = fmt::format("run/{}", step - 1)}));
    server.CollectAll();
    EXPECT_LT(Must(opened->Load(TargetsIn(held))).received_bytes, kKiB);
    EXPECT_TRUE(held == trained);
  }
  EXPECT_GT(server.store().metrics->compacted_bytes, 0);
}

TEST(Publishing, ForEachGivesWholeEntriesInTurnUntilItIsStopped) {
  const TestServer server;
  State state = NoisyState({1, 2, 3}, 24 * kMiB);
  state["empty"] = Noise(0, 0);
  Must(server.Save("run/0", state));
  const auto opened = Must(server.client().Open("run/0"));
  std::vector<const StoredEntry*> wanted;
  for (const StoredEntry& stored : opened->entries()) wanted.push_back(&stored);
  const auto refuse = [](const StoredEntry&, Bytes) { return absl::AbortedError("enough"); };
  EXPECT_THAT(opened->ForEach(wanted, refuse), Fails(absl::StatusCode::kAborted, "enough"));
  State taken;
  EXPECT_OK(opened->ForEach(wanted, [&](const StoredEntry& stored, Bytes bytes) {
    EXPECT_EQ(&stored, wanted[taken.size()]);
    taken[stored.entry.key] = {stored.entry.dtype, stored.entry.shape, std::string(AsText(bytes))};
    return absl::OkStatus();
  }));
  EXPECT_TRUE(taken == state);
}

}  // namespace
}  // namespace shardkeep::server
