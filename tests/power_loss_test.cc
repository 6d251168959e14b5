// Cuts the power before every single change that the server makes to its disk.
//
// A workload runs once, through the real client and server. Before each change, the disk is copied
// as a power loss could leave it, along with what clients had been told by then. Each copy must
// then open and hold exactly one of the allowed states.

#include "server/store/store.h"
#include "tests/support/checks.h"
#include "tests/support/test_server.h"

namespace shardkeep::server {
namespace {

using Step = SimulatedDisk::Step;
using SkipRule = std::function<bool(const Step&)>;

struct Crash {
  std::string during;
  std::shared_ptr<SimulatedDisk> disk;
  std::shared_ptr<const std::vector<States>> allowed;
};

class Workload {
 public:
  Workload(Random& random, SkipRule is_skipped) : random_(random.Next()) {
    disk_.SetHook([this, is_skipped = std::move(is_skipped)](const Step& step) {
      Record(fmt::format("step {} on {}", static_cast<int>(step.kind), step.path));
      return is_skipped(step) ? absl::CancelledError("") : absl::OkStatus();
    });
  }

  std::vector<Crash> Run() && {
    Act("start", {{}}, [&] {
      server_.emplace(disk_, ServerOptions{.store = {.records_per_snapshot = 3}});
      return absl::OkStatus();
    });
    Save("run/1", {1, 2, 3, 4});
    Save("run/2", {1, 5, 6, 7});
    Maintain();
    Save("run/1", {1, 5, 8, 9});
    Act("copy", {With("run/copy", now_.at("run/2"))},
        [&] { return server_->admin().Copy("run/2", "run/copy").status(); });
    Tag("run/2");
    Act("label", {With("run/1 score", {{"0.7", {}}})},
        [&] { return server_->admin().Label("run/1", {{"score", "0.7"}}).status(); });
    Tag("run/1");
    Delete("run/2");
    Collect();
    Maintain();
    Act("restart", {now_}, [&] {
      server_->Restart();
      return absl::OkStatus();
    });
    Delete("run/copy");
    EXPECT_GT(Collect().moved_bytes, 0) << "the workload must compact";
    Act("untag", {Without("run/prod")},
        [&] { return server_->admin().Untag("run/prod").status(); });
    Act("retain", {now_},
        [&] { return server_->admin().SetRetention("run", {.keep_last = 1}).status(); });
    const State last = NoisyState({1, 10, 11, 12});
    Act("save and expire", {With("run/3", last), {{"run/3", last}}},
        [&] { return server_->Save("run/3", last).status(); });
    Act("save a base", {With("other/1", last)},
        [&] { return server_->Save("other/1", last, {.delta = true}).status(); });
    State patched = last;
    patched["t1"].bytes[7] ^= 1;
    Act("save a delta", {With("other/2", patched)},
        [&] { return server_->Save("other/2", patched, {.delta = true}).status(); });
    Maintain();
    Collect();
    server_.reset();
    return std::move(crashes_);
  }

 private:
  States With(const std::string& name, const State& state) const {
    States states = now_;
    states[name] = state;
    return states;
  }

  States Without(const std::string& name) const {
    States states = now_;
    states.erase(name);
    return states;
  }

  // `stages` are the states that the action passes through, ending with the one it acknowledges.
  void Act(const std::string& name, std::vector<States> stages,
           const std::function<absl::Status()>& action) {
    const States after = stages.back();
    stages.push_back(now_);
    Allow(name, std::move(stages));
    ASSERT_OK(action());
    now_ = after;
    Allow("after " + name, {now_});
    Record("its end");
  }

  void Save(const std::string& name, const std::vector<uint64_t>& seeds) {
    const State state = NoisyState(seeds);
    Act("save " + name, {With(name, state)},
        [&] { return server_->Save(name, state, {.overwrite = true}).status(); });
  }

  void Delete(const std::string& name) {
    Act("delete " + name, {Without(name)}, [&] { return server_->client().Delete(name); });
  }

  void Tag(const std::string& name) {
    Act("tag " + name, {With("run/prod", now_.at(name))},
        [&] { return server_->admin().Tag(name, "prod").status(); });
  }

  void Maintain() {
    Act("snapshot", {now_}, [&] { return server_->store().ledger.Maintain(); });
  }

  CollectResult Collect() {
    Allow("collect", {now_});
    server_->CollectAll();
    // The background collector may have got there first.
    return {.moved_bytes = server_->store().metrics->compacted_bytes};
  }

  void Allow(std::string during, std::vector<States> allowed) {
    const MutexLock lock(mu_);
    during_ = std::move(during);
    allowed_ = std::make_shared<const std::vector<States>>(std::move(allowed));
  }

  // The disk is copied first: what is allowed must be no older than the copy's newest change, and
  // inside a hook it cannot be newer, since the workload is waiting or has nothing to change.
  void Record(const std::string& where) {
    std::vector<std::shared_ptr<SimulatedDisk>> disks;
    disks.push_back(disk_.AfterPowerLoss(0));
    disks.push_back(disk_.AfterPowerLoss(next_seed_++));
    disks.push_back(disk_.AfterKill());
    const MutexLock lock(mu_);
    for (const auto& disk : disks) crashes_.push_back({during_ + ", " + where, disk, allowed_});
  }

  Random random_;
  std::atomic<uint64_t> next_seed_ = random_.Next();
  SimulatedDisk disk_;
  States now_;
  Mutex mu_;
  std::string during_;
  std::shared_ptr<const std::vector<States>> allowed_;
  std::vector<Crash> crashes_;
  std::optional<TestServer> server_;
};

// Recovers, collects, and checks what is there after each. Returns what was found.
absl::StatusOr<States> Recover(SimulatedDisk& disk, const std::vector<States>& allowed,
                               StoreOptions::Rebuild rebuild) {
  ASSIGN_OR_RETURN(const OpenedDisk opened,
                   OpenedDisk::Open(disk, {.lease = absl::ZeroDuration(), .rebuild = rebuild}));
  Store& store = *opened.store;
  ASSIGN_OR_RETURN(States found, ReadAll(store));
  if (std::ranges::find(allowed, found) == allowed.end()) {
    return absl::InternalError("found " + testing::PrintToString(found));
  }
  RETURN_IF_ERROR(
      store.collector->Collect(Collector::Reach::kEverything, false, FullSpeed).status());
  ASSIGN_OR_RETURN(const States collected, ReadAll(store));
  if (collected != found) return absl::InternalError("collection changed a checkpoint");
  ASSIGN_OR_RETURN(const std::vector<FileInfo> packs, store.blobs->List("packs"));
  ASSIGN_OR_RETURN(const std::vector<PackId> known, store.catalog.AllPacks());
  if (packs.size() != known.size()) return absl::InternalError("a pack has leaked");
  return found;
}

absl::Status Check(const Crash& crash, Random& random, bool crash_again) {
  using Rebuild = StoreOptions::Rebuild;
  const std::unique_ptr<SimulatedDisk> bare = crash.disk->AfterKill();
  std::vector<std::unique_ptr<SimulatedDisk>> again;
  if (crash_again) {
    crash.disk->SetHook([&](const Step&) {
      again.push_back(crash.disk->AfterPowerLoss(random.Next()));
      return absl::OkStatus();
    });
  }
  ASSIGN_OR_RETURN(const States found, Recover(*crash.disk, *crash.allowed, Rebuild::kNo));
  // What a server has shown, it never takes back. And the blobs alone say the same.
  RETURN_IF_ERROR(Recover(*crash.disk->AfterPowerLoss(0), {found}, Rebuild::kNo).status());
  if (Soaking() || random.OneIn(4)) {
    RETURN_IF_ERROR(Annotate(Recover(*bare, {found}, Rebuild::kYes).status(), "rebuilding"));
  }
  for (const auto& disk : again) {
    RETURN_IF_ERROR(Annotate(Recover(*disk, *crash.allowed, Rebuild::kNo).status(), "in recovery"));
  }
  return absl::OkStatus();
}

absl::Status FirstViolation(Random& random, const SkipRule& is_skipped, int crash_again_one_in) {
  const std::vector<Crash> crashes = Workload(random, is_skipped).Run();
  testing::Test::RecordProperty("crashes", static_cast<int>(crashes.size()));
  for (const Crash& crash : crashes) {
    RETURN_IF_ERROR(Annotate(Check(crash, random, random.OneIn(crash_again_one_in)), crash.during));
  }
  return absl::OkStatus();
}

TEST(PowerLoss, AcknowledgedChangesSurviveAndOthersAreWholeOrAbsent) {
  ForSeeds(1, [](Random& random) {
    EXPECT_OK(FirstViolation(random, [](const Step&) { return false; }, Soaking() ? 20 : 100));
  });
}

// The parameter is the magic of a kind of blob, or the end of a directory's path.
class WithoutOneSync : public testing::TestWithParam<std::string> {};

TEST_P(WithoutOneSync, TheTestFails) {
  const SkipRule is_skipped = [what = GetParam()](const Step& step) {
    if (step.kind == Step::Kind::kSyncDirectory) return step.path.ends_with(what);
    return step.contents.find(what) != std::string_view::npos;
  };
  Random random(1);
  EXPECT_NE(FirstViolation(random, is_skipped, INT32_MAX), absl::OkStatus());
}

INSTANTIATE_TEST_SUITE_P(Each, WithoutOneSync,
                         testing::Values("SKEEPACK", "SKEEPMAN", "SKEEPLOG", "SKEEPSNP", "/packs",
                                         "/manifests", "/log", "/snapshots", "/simulated"));

}  // namespace
}  // namespace shardkeep::server
