#include "server/catalog/snapshots.h"

#include "server/catalog/keys.h"
#include "server/storage/blob_names.h"
#include "server/store/store.h"
#include "tests/support/checks.h"
#include "tests/support/test_server.h"

namespace shardkeep::server {
namespace {

RowChanges AllOf(const Rows& rows) {
  RowChanges all;
  EXPECT_OK(rows.Scan("", "", [&](std::string_view key, std::string_view value) {
    return all.emplace(key, value).second;
  }));
  return all;
}

class SnapshotInParts : public testing::Test {
 protected:
  SnapshotInParts() {
    for (int step = 0; step < 10; ++step)
      Must(server_.Save(fmt::format("r/{}", step), NoisyState({1})));
    number_ = Must(WriteSnapshot(blobs_, *server_.store().rows, /*part_bytes=*/1000));
  }

  std::vector<FileInfo> Blobs() { return Must(blobs_.List(kSnapshotFolder)); }

  SimulatedDisk other_disk_;
  const OpenedDisk elsewhere_ = Must(OpenedDisk::Open(other_disk_));
  Rows& other_rows_ = *elsewhere_.store->rows;
  SimulatedDisk disk_;
  TestServer server_{disk_};
  BlobStore& blobs_ = *server_.store().blobs;
  uint64_t number_ = 0;
};

TEST_F(SnapshotInParts, TakesThePlaceOfTheLog) {
  ASSERT_GT(Blobs().size(), 5);
  for (const FileInfo& blob : Blobs()) EXPECT_LT(blob.size_bytes, 1500);
  const std::unique_ptr<SimulatedDisk> copy = disk_.AfterPowerLoss(0);
  for (const FileInfo& record : Must(copy->List("/simulated/log"))) {
    ASSERT_OK(copy->Remove("/simulated/log/" + record.name));
  }
  const OpenedDisk rebuilt =
      Must(OpenedDisk::Open(*copy, {.rebuild = StoreOptions::Rebuild::kYes}));
  EXPECT_EQ(Must(ReadAll(*rebuilt.store)), Must(ReadAll(server_.store())));
}

TEST_F(SnapshotInParts, ReplacesEveryRowOrNone) {
  ASSERT_OK(other_rows_.Write({{"stale", "row"}}));
  const RowChanges before = AllOf(other_rows_);
  const std::map<std::string, std::string> files = disk_.Files();
  const std::string some_part = files.at("/simulated/" + Blobs()[1].name);
  for (const FileInfo& blob : Blobs()) {
    const std::string path = "/simulated/" + blob.name;
    for (const std::string& wrong : {files.at(path).substr(1), some_part}) {
      if (wrong == files.at(path)) continue;
      disk_.Tamper(path, wrong);
      EXPECT_THAT(RestoreSnapshot(blobs_, number_, other_rows_),
                  Fails(Reason::kDamaged, blob.name));
      EXPECT_EQ(AllOf(other_rows_), before);
    }
    disk_.Tamper(path, files.at(path));
  }
  ASSERT_OK(RestoreSnapshot(blobs_, number_, other_rows_));
  EXPECT_EQ(AllOf(other_rows_), AllOf(*server_.store().rows));
}

TEST_F(SnapshotInParts, WhatABrokenRestoreLeftIsNotBuiltOn) {
  ASSERT_OK(DeleteSnapshotsBefore(blobs_, number_ + 1));
  ASSERT_OK(other_rows_.Write({{std::string(keys::kApplied), std::nullopt}, {"stale", "row"}}));
  ASSERT_OK(Recover(blobs_, other_rows_, OnLogDamage::kRefuse));
  EXPECT_EQ(AllOf(other_rows_), AllOf(*server_.store().rows));
}

TEST_F(SnapshotInParts, IsDeletedWithAllItsParts) {
  const size_t count = Blobs().size();
  ASSERT_OK(DeleteSnapshotsBefore(blobs_, number_));
  ASSERT_OK(DeleteUnfinishedSnapshots(blobs_, number_));
  EXPECT_EQ(Blobs().size(), count);
  ASSERT_OK(DeleteSnapshotsBefore(blobs_, number_ + 1));
  EXPECT_THAT(Blobs(), testing::IsEmpty());
}

TEST_F(SnapshotInParts, ThatWasNeverFinishedIsDeletedUnlessItMayBeASuccessors) {
  ASSERT_OK(blobs_.Delete(NumberedName(kSnapshotFolder, number_)));
  ASSERT_OK(DeleteUnfinishedSnapshots(blobs_, number_ - 1));
  EXPECT_GT(Blobs().size(), 4);
  ASSERT_OK(DeleteUnfinishedSnapshots(blobs_, number_));
  EXPECT_THAT(Blobs(), testing::IsEmpty());
}

}  // namespace
}  // namespace shardkeep::server
