// Retention keeps its own index of a run. Here it is held to the rules as the manual states them.
#include <algorithm>

#include "server/store/store.h"
#include "tests/support/checks.h"
#include "tests/support/test_server.h"
#include "transport/convert.h"

namespace shardkeep::server {
namespace {

struct Modelled {
  std::string name;
  int64_t step;
  std::optional<int> loss;
  int hour;
  bool went_back;  // Its step was lower than that of the latest before it.
  bool pinned = false;
};

// `run` is in commit order.
void ApplyRules(const v1::Retention& policy, int hour, std::vector<Modelled>& run) {
  if (KeepsEverything(FromProto(policy))) return;
  if (policy.keep_best() > 0 &&
      std::ranges::none_of(run, [](const auto& it) { return it.loss.has_value(); }))
    return;
  std::vector<Modelled> kept;
  for (const Modelled& it : run) {
    const auto is_better = [&](const Modelled& other) {
      return other.loss &&
             (other.loss == it.loss ? &other > &it
                                    : (other.loss > it.loss) == policy.best_is_highest());
    };
    if (it.pinned || &run.back() - &it < std::max(1U, policy.keep_last()) ||
        (policy.keep_every_steps() > 0 && it.step % policy.keep_every_steps() == 0) ||
        std::cmp_less((hour - it.hour) * 3600, policy.keep_within_seconds()) ||
        (it.loss && std::ranges::count_if(run, is_better) < policy.keep_best())) {
      kept.push_back(it);
    }
  }
  run = kept;
}

v1::Retention RandomPolicy(Random& random) {
  v1::Retention policy;
  policy.set_keep_last(random.Between(0, 3));
  if (random.OneIn(2)) policy.set_keep_every_steps(random.Between(2, 5));
  if (random.OneIn(2)) policy.set_keep_within_seconds(random.Between(0, 2) * 3600 + 1800);
  if (random.OneIn(2)) {
    policy.set_keep_best(random.Between(1, 3));
    policy.set_best_label("loss");
    policy.set_best_is_highest(random.OneIn(2));
  }
  return policy;
}

class ModelledRun {
 public:
  void Change(Random& random) {
    if (random.OneIn(100)) server_.Restart();
    if (random.OneIn(6)) {
      server_.clock().Skip(absl::Hours(1));
      ++hour_;
    }
    Checkpoints& checkpoints = server_.store().checkpoints;
    const int step = random.Between(0, 25);
    const std::string name = fmt::format("{}/{}", run_name_, step);
    const auto found = std::ranges::find(run_, name, &Modelled::name);
    if (random.OneIn(12)) {
      Must(checkpoints.SetRetention(run_name_, policy_ = RandomPolicy(random), /*dry_run=*/false));
    } else if (found != run_.end() && (found->pinned || random.OneIn(3))) {
      Must(checkpoints.SetPinned(*CheckpointName::Parse(name), found->pinned = !found->pinned));
      return;
    } else if (found != run_.end() && random.OneIn(2)) {
      ASSERT_OK(server_.client().Delete(name));
      run_.erase(found);
      return;
    } else {
      const bool goes_back = !run_.empty() && step < run_.back().step;
      const bool is_spared = goes_back && !run_.back().went_back;
      if (found != run_.end()) run_.erase(found);
      const std::optional<int> loss =
          random.OneIn(3) ? std::nullopt : std::optional<int>(random.Between(0, 5));
      Must(server_.Save(
          name, {},
          {.overwrite = true, .labels = {{"loss", loss ? std::to_string(*loss) : "nan"}}}));
      run_.push_back({name, step, loss, hour_, goes_back});
      if (is_spared) return;
    }
    ApplyRules(policy_, hour_, run_);
  }

  void ExpectSameAsModel() {
    std::vector<std::string> names;
    ASSERT_OK(server_.store().catalog.ForEachInRun(run_name_, 0, [&](const v1::Checkpoint& it) {
      return !names.emplace_back(it.name()).empty();
    }));
    std::vector<std::string> expected(run_.size());
    std::ranges::transform(run_, expected.begin(), &Modelled::name);
    ASSERT_EQ(names, expected) << policy_.ShortDebugString();
  }

 private:
  SimulatedDisk disk_;
  TestServer server_{disk_};
  const std::string run_name_ = "run";
  v1::Retention policy_;
  std::vector<Modelled> run_;
  int hour_ = 0;
};

TEST(Retaining, FollowsItsRulesThroughEveryKindOfChange) {
  ForSeeds(12, [&](Random& random) {
    ModelledRun run;
    for (int i = 0; i < 120 && !HasFailure(); ++i) {
      run.Change(random);
      run.ExpectSameAsModel();
    }
  });
}

}  // namespace
}  // namespace shardkeep::server
