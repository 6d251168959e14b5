#include "common/lru_cache.h"

#include <atomic>

#include "absl/time/clock.h"
#include "common/parallel.h"
#include "tests/support/checks.h"

namespace shardkeep {
namespace {

using Cache = LruCache<int, int>;

int64_t Small(int) { return 1; }

TEST(LruCache, CallersThatMissTogetherLoadOnce) {
  Cache cache(1000);
  std::atomic<int> asking = 0;
  std::atomic<int> loads = 0;
  const auto load = [&]() -> Cache::Loaded {
    while (asking < 8) absl::SleepFor(absl::Milliseconds(1));
    absl::SleepFor(absl::Milliseconds(20));
    return std::make_shared<const int>(++loads);
  };
  EXPECT_OK(ParallelFor(8, 8, [&](size_t) {
    ++asking;
    EXPECT_EQ(*Must(cache.FindOrLoad(7, load, Small)), 1);
    return absl::OkStatus();
  }));
  EXPECT_EQ(loads, 1);
}

TEST(LruCache, AFailureIsNotKept) {
  Cache cache(1000);
  EXPECT_THAT(cache.FindOrLoad(
                  7, [] { return absl::UnavailableError("busy"); }, Small),
              Fails(absl::StatusCode::kUnavailable, "busy"));
  EXPECT_EQ(*Must(cache.FindOrLoad(7, [] { return std::make_shared<const int>(3); }, Small)), 3);
}

}  // namespace
}  // namespace shardkeep
