// Keeps the fuzz targets working between runs of `make fuzz`.
#include "tests/fuzz/targets.h"
#include "tests/support/checks.h"

namespace shardkeep {
namespace {

TEST(FuzzTargets, AcceptTheirSeedsAndRefuseSomeMutationsWithoutCrashing) {
  for (const auto& [name, target] : FuzzTargets()) {
    SCOPED_TRACE(name);
    for (const std::string& seed : target.seeds) EXPECT_TRUE(target.run(seed));
    int refused = 0;
    ForSeeds(2000, [&](Random& random) {
      std::string input = target.seeds[random.Next() % target.seeds.size()];
      for (int i = random.Between(1, 3); i > 0; --i) {
        input[random.Next() % input.size()] = static_cast<char>(random.Next());
      }
      refused += target.run(input) ? 0 : 1;
    });
    EXPECT_GT(refused, 0);
  }
}

}  // namespace
}  // namespace shardkeep
