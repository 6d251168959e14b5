#include "server/storage/read_history.h"

#include <gtest/gtest.h>

namespace shardkeep::server {
namespace {

TEST(ReadHistory, ASaveIsCachedFromTheFirstPieceThatIsWantedTwice) {
  ReadHistory history;
  const PackId first{SaveId{1}, 1};
  const PackId second{SaveId{1}, 2};
  EXPECT_FALSE(history.NoteRead(first, 0, 100));
  EXPECT_TRUE(history.NoteRead(first, 100, kMiB));
  EXPECT_TRUE(history.NoteRead(first, 100 + kMiB, kMiB));
  EXPECT_TRUE(history.NoteRead(second, 100, kMiB));
  EXPECT_TRUE(history.NoteRead(second, kMaxPackBytes, kMiB));

  EXPECT_FALSE(history.NoteRead(first, 100, kMiB));
  EXPECT_FALSE(history.NoteRead(second, 9 * kMiB, kMiB));
  EXPECT_TRUE(history.NoteRead({SaveId{2}, 1}, 100, kMiB));
}

TEST(ReadHistory, CompactedPacksAreJudgedOneByOne) {
  ReadHistory history;
  const PackId first{SaveId{}, 1};
  EXPECT_TRUE(history.NoteRead(first, 0, kMiB));
  EXPECT_FALSE(history.NoteRead(first, 0, kMiB));
  EXPECT_FALSE(history.NoteRead(first, kMiB, kMiB));
  EXPECT_TRUE(history.NoteRead({SaveId{}, 2}, 0, kMiB));
}

}  // namespace
}  // namespace shardkeep::server
