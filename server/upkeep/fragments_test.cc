#include "server/upkeep/fragments.h"

#include <algorithm>

#include "common/limits.h"
#include "tests/support/checks.h"

namespace shardkeep::server {
namespace {

using testing::IsEmpty;

constexpr int64_t kPackBytes = 128 * kMiB;

PackSize Written(uint64_t save, int64_t bytes) { return {PackId::New(SaveId{save}), bytes, 1}; }

TEST(Fragments, TheSmallPacksOfOneWideSaveAreLeftAlone) {
  std::vector<PackSize> used;
  used.reserve(2000);
  for (int rank = 0; rank < 2000; ++rank) used.push_back(Written(1 + rank % 2, kMiB));
  EXPECT_THAT(ChooseFragments(used, kPackBytes), IsEmpty());
}

TEST(Fragments, LargePacksAreLeftAlone) {
  std::vector<PackSize> used;
  for (uint64_t save = 1; save < 100; ++save) used.push_back(Written(save, 16 * kMiB));
  EXPECT_THAT(ChooseFragments(used, kPackBytes), IsEmpty());
}

TEST(Fragments, SmallPacksStayFewAndEachByteIsRewrittenAFewTimes) {
  ForSeeds(20, [](Random& random) {
    const int64_t most_bytes = int64_t{1} << random.Between(10, 23);
    std::vector<PackSize> used;
    int64_t saved_bytes = 0;
    int64_t rewritten_bytes = 0;
    for (uint64_t save = 1; save <= 3000; ++save) {
      saved_bytes +=
          used.emplace_back(Written(save, random.Between(most_bytes / 2, most_bytes))).bytes;
      PackSize merged = Written(0, 0);
      for (const PackId id : ChooseFragments(used, kPackBytes)) {
        const auto pack = std::ranges::find(used, id, &PackSize::id);
        merged.bytes += pack->bytes;
        used.erase(pack);
      }
      rewritten_bytes += merged.bytes;
      if (merged.bytes > 0 && merged.bytes < 16 * kMiB) used.push_back(merged);
      ASSERT_LE(used.size(), 5);
    }
    EXPECT_LE(rewritten_bytes, 30 * saved_bytes);
  });
}

}  // namespace
}  // namespace shardkeep::server
