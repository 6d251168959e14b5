// The contract of BlobStore, held against a local directory and a real bucket alike.
#include <atomic>
#include <filesystem>
#include <random>

#include "server/base/threads.h"
#include "server/bucket/bucket_blob_store.h"
#include "server/bucket/http.h"
#include "server/storage/blob_names.h"
#include "server/storage/local_blob_store.h"
#include "tests/support/checks.h"

namespace shardkeep::server {
namespace {

using testing::IsEmpty;

std::string Noise(size_t bytes) {
  std::string noise(bytes, '\0');
  std::minstd_rand random(bytes);
  for (char& c : noise) c = static_cast<char>(random());
  return noise;
}

class Blobs : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "bucket" && Environment("SHARDKEEP_TEST_BUCKET").empty()) {
      GTEST_SKIP() << "needs SHARDKEEP_TEST_BUCKET; the Python tests start SeaweedFS and set it";
    }
    std::filesystem::create_directory(directory_);
    Reopen();
  }
  void TearDown() override { std::filesystem::remove_all(directory_); }

  // Nothing is cached after this.
  void Reopen() {
    const BucketOptions bucket{.url = Environment("SHARDKEEP_TEST_BUCKET") + "/" + id_,
                               .endpoint = Environment("SHARDKEEP_TEST_S3_ENDPOINT")};
    blobs_ = nullptr;
    blobs_ = Must(GetParam() == "local" ? OpenLocalBlobStore(PosixFileSystem(), directory_)
                                        : OpenBucketBlobStore(bucket, directory_, metrics_));
  }

  absl::Status Put(const std::string& name, std::string_view bytes) {
    ASSIGN_OR_RETURN(const auto writer, blobs_->Create(name, Reserve::kKeep));
    for (size_t at = 0; at < bytes.size(); at += 1'000'003) {
      RETURN_IF_ERROR(writer->Append(AsBytes(bytes.substr(at, 1'000'003))));
    }
    return writer->Commit();
  }

  std::string Get(const std::string& name) {
    const std::unique_ptr<ReadableFile> file = Must(blobs_->Open(name));
    std::string bytes(file->size_bytes(), '\0');
    EXPECT_OK(file->ReadAt(0, AsMutableBytes(bytes)));
    return bytes;
  }

  const std::string id_ = fmt::format("contract-{:x}", RandomId());
  const std::string directory_ = testing::TempDir() + id_;
  Metrics metrics_;
  std::unique_ptr<BlobStore> blobs_;
};

TEST_P(Blobs, OfEverySizeComeBackWhole) {
  for (const int64_t bytes : {0L, 1L, 16 * kKiB, 16 * kKiB + 1, 4 * kMiB, 8 * kMiB + 1}) {
    for (const char* folder : {"packs", "log"}) {
      const std::string name = fmt::format("{}/{}", folder, bytes);
      const std::string noise = Noise(bytes);
      ASSERT_OK(Put(name, noise));
      EXPECT_TRUE(Get(name) == noise) << name;
      Reopen();
      EXPECT_TRUE(Get(name) == noise) << name;
    }
  }
}

TEST_P(Blobs, GiveAnyRangeAndNothingPastTheEnd) {
  const std::string noise = Noise(9 * kMiB);
  ASSERT_OK(Put("packs/a", noise));
  Reopen();
  const std::unique_ptr<ReadableFile> file = Must(blobs_->Open("packs/a"));
  std::string part(20'000, '\0');
  for (const auto read : {&ReadableFile::ReadAt, &ReadableFile::ReadOnce}) {
    for (const int64_t at : {0L, 4 * kMiB - 7, 4 * kMiB, 9 * kMiB - 20'000}) {
      ASSERT_OK(((*file).*read)(at, AsMutableBytes(part)));
      EXPECT_TRUE(part == noise.substr(at, part.size())) << at;
    }
    for (const int64_t at : {9 * kMiB - 19'999, 9 * kMiB, 90 * kMiB}) {
      EXPECT_TRUE(absl::IsDataLoss(((*file).*read)(at, AsMutableBytes(part)))) << at;
    }
  }
}

TEST_P(Blobs, AreAbsentUntilCommitted) {
  std::unique_ptr<BlobWriter> writer = Must(blobs_->Create("packs/a", Reserve::kKeep));
  ASSERT_OK(writer->Append(AsBytes(Noise(5 * kMiB))));
  EXPECT_TRUE(absl::IsNotFound(blobs_->Open("packs/a").status()));
  writer = nullptr;
  EXPECT_THAT(Must(blobs_->List("packs")), IsEmpty());
}

TEST_P(Blobs, AreNeverReplacedEvenByTheSameBytes) {
  for (const char* name : {"packs/a", "log/a"}) {
    ASSERT_OK(Put(name, "first"));
    EXPECT_TRUE(absl::IsAlreadyExists(Put(name, "first")));
    EXPECT_TRUE(absl::IsAlreadyExists(Put(name, "second")));
    EXPECT_EQ(Get(name), "first");
  }
}

TEST_P(Blobs, HaveOneWinnerAmongRacingWriters) {
  for (int round = 0; round < 2; ++round) {
    const std::string name = NumberedName(kLogFolder, round);
    std::vector<absl::Status> outcomes(4);
    {
      std::vector<std::jthread> writers(outcomes.size());
      for (size_t i = 0; i < writers.size(); ++i) {
        writers[i] = std::jthread([&, i] { outcomes[i] = Put(name, std::to_string(i)); });
      }
    }
    EXPECT_EQ(std::ranges::count_if(outcomes, absl::IsAlreadyExists), 3);
    EXPECT_OK(outcomes.at(std::stoi(Get(name))));
  }
}

TEST_P(Blobs, AreListedInOrderPastAPageAndByFolder) {
  constexpr size_t kCount = 1010;  // S3 lists 1,000 at a time.
  ASSERT_OK(RunOverlapped(kCount, [&](size_t i) {
    return Put(NumberedName(kLogFolder, i), std::string(1 + i % 7, 'x'));
  }));
  ASSERT_OK(Put("manifests/a", "x"));
  const std::vector<FileInfo> listed = Must(blobs_->List(kLogFolder));
  ASSERT_EQ(listed.size(), kCount);
  for (size_t i = 0; i < kCount; ++i) {
    EXPECT_EQ(listed[i].name, NumberedName(kLogFolder, i));
    EXPECT_EQ(listed[i].size_bytes, 1 + i % 7);
  }
}

TEST_P(Blobs, AreGoneOnceDeletedWithoutSeemingDamagedToAReader) {
  const std::string noise = Noise(kMiB);
  ASSERT_OK(Put("packs/a", noise));
  const std::unique_ptr<ReadableFile> file = Must(blobs_->Open("packs/a"));
  EXPECT_OK(blobs_->Delete("packs/a"));
  EXPECT_OK(blobs_->Delete("packs/a"));
  EXPECT_TRUE(absl::IsNotFound(blobs_->Open("packs/a").status()));
  EXPECT_THAT(Must(blobs_->List("packs")), IsEmpty());
  std::string part(100, '\0');
  const absl::Status read = file->ReadAt(0, AsMutableBytes(part));
  EXPECT_TRUE(read.ok() ? noise.starts_with(part) : absl::IsNotFound(read)) << read;
}

INSTANTIATE_TEST_SUITE_P(, Blobs, testing::Values("local", "bucket"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace shardkeep::server
