#include "server/bucket/block_cache.h"

#include <fcntl.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include "absl/time/clock.h"
#include "tests/support/checks.h"

namespace shardkeep::server {
namespace {

class CacheOfTwoBlocks : public testing::Test {
 protected:
  // The first byte of a block that is full of its blob's name.
  char Read(char blob) {
    std::string byte(1, '\0');
    EXPECT_OK(cache_.Read({{blob}, 0}, 100, 0, AsMutableBytes(byte), [&](MutableBytes whole) {
      absl::SleepFor(absl::Milliseconds(5));
      std::ranges::fill(whole, static_cast<std::byte>(blob));
      return absl::OkStatus();
    }));
    return byte[0];
  }

  Metrics metrics_;
  BlockCache cache_{Must(Descriptor::Open(testing::TempDir(), O_RDWR | O_TMPFILE)),
                    2 * BlockCache::kBlockBytes, metrics_};
};

TEST_F(CacheOfTwoBlocks, EvictsTheLeastRecentlyUsed) {
  for (const char blob : std::string("abacab")) EXPECT_EQ(Read(blob), blob);
  EXPECT_EQ(metrics_.disk_cache_misses, 4);
  EXPECT_EQ(metrics_.disk_cache_hits, 2);
}

TEST_F(CacheOfTwoBlocks, FetchesOnceForConcurrentReaders) {
  std::vector<std::jthread> readers(8);
  for (std::jthread& reader : readers) reader = std::jthread([&] { EXPECT_EQ(Read('a'), 'a'); });
  readers.clear();
  EXPECT_EQ(metrics_.disk_cache_misses, 1);
}

TEST_F(CacheOfTwoBlocks, NeverGivesAwayABlockInUseAndStillReadsWhenFull) {
  const std::array held = {cache_.Allocate(), cache_.Allocate()};
  ASSERT_OK(held[0]->Write(0, AsBytes("x")));
  cache_.Insert({"x", 0}, held[0]);
  EXPECT_EQ(cache_.Allocate(), nullptr);
  EXPECT_EQ(Read('a'), 'a');
  std::string byte(1, '\0');
  ASSERT_OK(held[0]->Read(0, AsMutableBytes(byte)));
  EXPECT_EQ(byte, "x");
}

TEST_F(CacheOfTwoBlocks, FetchesAheadOnceAndForgetsAFailure) {
  const auto fill = [](MutableBytes whole) {
    std::ranges::fill(whole, std::byte{'x'});
    return absl::OkStatus();
  };
  const auto size = [] { return 100; };
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(cache_.ReadAhead({"a", 0}, size, fill));
  cache_.ReadAhead({"b", 0}, size, [](MutableBytes) { return absl::UnavailableError("down"); });
  EXPECT_EQ(Read('a'), 'x');
  EXPECT_EQ(Read('b'), 'b');
  EXPECT_EQ(metrics_.disk_cache_misses, 3);
}

TEST_F(CacheOfTwoBlocks, KeepsNothingOfAFailedFetch) {
  std::string byte(1, '\0');
  EXPECT_FALSE(cache_
                   .Read({"a", 0}, 100, 0, AsMutableBytes(byte),
                         [](MutableBytes) { return absl::UnavailableError("down"); })
                   .ok());
  EXPECT_EQ(Read('a'), 'a');
}

TEST(BlockCache, ServesMoreBlocksThanItKeepsInMemory) {
  constexpr int kBlocks = 40;
  const std::string path = fmt::format("{}cache-{:x}", testing::TempDir(), RandomId());
  Metrics metrics;
  BlockCache cache(Must(Descriptor::Open(path, O_RDWR | O_CREAT)),
                   kBlocks * BlockCache::kBlockBytes, metrics);
  std::filesystem::remove(path);
  for (int i = 0; i < 2 * kBlocks; ++i) {
    const std::string block(4090 + i % kBlocks, static_cast<char>('A' + i % kBlocks));
    std::string end(10, '\0');
    ASSERT_OK(cache.Read({"a", i % kBlocks}, block.size(), block.size() - 10, AsMutableBytes(end),
                         [&](MutableBytes whole) {
                           CopyBytes(AsBytes(block), whole.data());
                           return absl::OkStatus();
                         }));
    EXPECT_EQ(end, block.substr(0, 10));
  }
  EXPECT_EQ(metrics.disk_cache_misses, kBlocks);
}

}  // namespace
}  // namespace shardkeep::server
