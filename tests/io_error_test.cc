// Fails each change to the disk in turn, and fills the disk up.
#include "server/store/store.h"
#include "tests/support/checks.h"
#include "tests/support/test_server.h"

namespace shardkeep::server {
namespace {

using Kind = SimulatedDisk::Step::Kind;
using absl::StatusCode;
using testing::AnyOf;
using testing::HasSubstr;

States AfterPowerLoss(const SimulatedDisk& disk, uint64_t seed) {
  const std::unique_ptr<SimulatedDisk> left = disk.AfterPowerLoss(seed);
  return Must(ReadAll(*Must(OpenedDisk::Open(*left)).store));
}

struct Fault {
  absl::Status error;
  // Whether the later steps fail too.
  bool lasting;
};

class FailingStep : public testing::TestWithParam<Fault> {};

TEST_P(FailingStep, IsNeverAcknowledged) {
  const Fault& fault = GetParam();
  const States before = {{"run/a", NoisyState({1, 2})}};
  const States after = {{"run/a", NoisyState({1, 3})}};
  int failures = 0;
  for (int doomed = 0;; ++doomed) {
    SCOPED_TRACE(doomed);
    SimulatedDisk disk;
    TestServer server(disk);
    ASSERT_OK(server.Save("run/a", before.at("run/a")));
    int steps = 0;
    std::optional<Kind> failed;
    bool read_only = false;
    disk.SetHook([&](const SimulatedDisk::Step& step) {
      if (steps++ != doomed && !(failed && fault.lasting)) return absl::OkStatus();
      if (!failed) failed = step.kind;
      read_only |= step.kind == Kind::kSyncDirectory ||
                   (step.kind == Kind::kSync && !absl::IsResourceExhausted(fault.error));
      return fault.error;
    });
    const absl::Status saved =
        server.Save("run/a", after.at("run/a"), {.overwrite = true}).status();
    disk.SetHook(nullptr);
    if (!failed) break;

    // Only the removal of a temporary name can fail without harm.
    EXPECT_TRUE(!saved.ok() || failed == Kind::kRemove);
    failures += saved.ok() ? 0 : 1;
    EXPECT_EQ(Is(saved, Reason::kReadOnly), read_only) << saved;
    EXPECT_EQ(Must(server.admin().Status()).read_only_reason.empty(), !read_only);
    const States& shown = saved.ok() ? after : before;
    EXPECT_EQ(Must(server.Read("run/a")), shown.at("run/a"));
    for (const uint64_t seed : {0, 1, 2}) {
      EXPECT_THAT(AfterPowerLoss(disk, seed), AnyOf(shown, read_only ? after : shown));
    }
    if (read_only) {
      EXPECT_THAT(server.client().Delete("run/a"), Fails(Reason::kReadOnly, "restart"));
      EXPECT_THAT(server.admin().Collect(), Fails(Reason::kReadOnly, ""));
      server.Restart();
    }
    EXPECT_OK(server.Save("run/b", after.at("run/a")));
    EXPECT_EQ(AfterPowerLoss(disk, 0).at("run/b"), after.at("run/a"));
  }
  EXPECT_GE(failures, 12) << "the pack, the manifest and the log record each take several steps";
}

INSTANTIATE_TEST_SUITE_P(
    Each, FailingStep,
    testing::Values(Fault{absl::InternalError("Input/output error"), false},
                    Fault{absl::InternalError("Input/output error"), true},
                    Fault{absl::ResourceExhaustedError("No space left on device"), false},
                    Fault{absl::ResourceExhaustedError("No space left on device"), true}));

TEST(FailingCollection, LosesNothing) {
  const State kept = NoisyState({1, 5, 6, 7});
  for (int doomed = 0;; ++doomed) {
    SCOPED_TRACE(doomed);
    SimulatedDisk disk;
    TestServer server(disk);
    ASSERT_OK(server.Save("run/a", NoisyState({1, 2, 3, 4})));
    ASSERT_OK(server.Save("run/b", kept));
    ASSERT_OK(server.client().Delete("run/a"));
    int steps = 0;
    disk.SetHook([&](const SimulatedDisk::Step&) {
      return steps++ == doomed ? absl::InternalError("Input/output error") : absl::OkStatus();
    });
    server.admin().Collect().IgnoreError();
    disk.SetHook(nullptr);
    EXPECT_EQ(Must(server.Read("run/b")), kept);
    EXPECT_EQ(AfterPowerLoss(disk, doomed), (States{{"run/b", kept}}));
    server.Restart();
    server.CollectAll();
    EXPECT_LT(server.PackBytes(), 4500);
    if (steps <= doomed && doomed > 20) break;
  }
}

TEST(FailingCatalog, StopsTheServerWritingButLosesNothing) {
  SimulatedDisk disk;
  TestServer server(disk);
  const State state = NoisyState({1});
  ASSERT_OK(server.Save("run/a", state));
  disk.SetHook([](const SimulatedDisk::Step& step) {
    return step.path.ends_with(".sst") ? absl::InternalError("I/O error") : absl::OkStatus();
  });
  EXPECT_NE(server.store().ledger.Maintain(), absl::OkStatus());
  EXPECT_THAT(server.Save("run/b", state), Fails(Reason::kReadOnly, "catalog"));
  EXPECT_THAT(Must(server.admin().Status()).read_only_reason, HasSubstr("catalog"));
  EXPECT_EQ(Must(server.Read("run/a")), state);
  disk.SetHook(nullptr);
  server.Restart();
  EXPECT_EQ(Must(server.Read("run/a")), state);
  EXPECT_OK(server.Save("run/c", state));
}

// The parameter says whether something else takes the last free byte.
class FullDisk : public testing::TestWithParam<bool> {};

TEST_P(FullDisk, FailsSavesWhileLoadsDeletionAndCollectionWork) {
  SimulatedDisk disk;
  disk.SetCapacity(64 * kMiB);
  TestServer server(disk);
  uint64_t saved = 0;
  absl::Status status;
  for (; status.ok(); saved += status.ok() ? 1 : 0) {
    status = server.Save(fmt::format("run/{}", saved), NoisyState({saved}, 10 * kMiB)).status();
  }
  EXPECT_THAT(status, Fails(StatusCode::kResourceExhausted, "disk is full"));
  EXPECT_EQ(std::ssize(Must(server.client().List("run"))), saved);
  if (GetParam()) {
    const std::string rest(Must(disk.GetSpace("")).free_bytes, 'x');
    ASSERT_OK(Must(disk.Create("/simulated/other"))->Append(AsBytes(rest)));
  }
  EXPECT_EQ(Must(server.Read("run/0")), NoisyState({0}, 10 * kMiB));
  EXPECT_OK(server.client().Delete("run/0"));
  EXPECT_OK(server.client().Delete("run/1"));
  server.CollectAll();
  EXPECT_OK(server.Save("run/again", NoisyState({99}, 10 * kMiB)));
}

INSTANTIATE_TEST_SUITE_P(Each, FullDisk, testing::Bool());

}  // namespace
}  // namespace shardkeep::server
