// A blob is one object, made by one conditional PUT. The largest is 2 GiB, within the 5 GB that S3
// allows a PUT, so there are no multipart uploads for a crash to leave behind. Uploads overlap the
// save because packs are small, and each stream starts its next while the last one uploads.
#include "server/bucket/bucket_blob_store.h"

#include <fcntl.h>
#include <libdeflate.h>

#include <algorithm>
#include <filesystem>

#include "common/status.h"
#include "common/text.h"
#include "server/base/logging.h"
#include "server/bucket/cached_objects.h"
#include "server/storage/blob_names.h"

namespace shardkeep::server {
namespace {

constexpr int64_t kBucketPackBytes = 32 * kMiB;
constexpr int64_t kMaxProbeBytes = 1 * kKiB;

uint32_t ExtendCrc(uint32_t crc, Bytes bytes) {
  // Given a null pointer, it starts afresh.
  return bytes.empty() ? crc : libdeflate_crc32(crc, bytes.data(), bytes.size());
}

// For blobs that their writers hold in memory anyway. A full cache never stops a commit or a
// deletion.
class RecordUpload final : public BlobWriter {
 public:
  RecordUpload(Bucket& bucket, std::string name) : bucket_(bucket), name_(std::move(name)) {}

  absl::Status Append(Bytes bytes) override {
    bytes_ += AsText(bytes);
    return absl::OkStatus();
  }

  absl::Status Commit() override { return bucket_.PutIfAbsent(name_, HttpBody::Of(bytes_)); }

 private:
  Bucket& bucket_;
  const std::string name_;
  std::string bytes_;
};

// Gathers a pack in the cache, uploads it from there, and leaves it there for its first readers.
class PackUpload final : public BlobWriter {
 public:
  PackUpload(Bucket& bucket, BlockCache& cache, std::string name)
      : bucket_(bucket), cache_(cache), name_(std::move(name)) {}

  absl::Status Append(Bytes bytes) override {
    crc_ = ExtendCrc(crc_, bytes);
    const int64_t offset_bytes = std::exchange(size_bytes_, size_bytes_ + std::ssize(bytes));
    return ForEachBlock(offset_bytes, bytes, [&](int64_t, int64_t within_bytes, Bytes part) {
      if (within_bytes == 0) blocks_.push_back(cache_.Allocate());
      if (blocks_.back()) return blocks_.back()->Write(within_bytes, part);
      return absl::ResourceExhaustedError(
          "the packs being written fill the server's disk cache; raise --disk-cache-mib, or make "
          "room on its disk");
    });
  }

  absl::Status Commit() override {
    const auto read = [&](int64_t offset_bytes, MutableBytes out) {
      return ForEachBlock(offset_bytes, out, [&](int64_t number, int64_t at, MutableBytes part) {
        return blocks_[number]->Read(at, part);
      });
    };
    RETURN_IF_ERROR(bucket_.PutIfAbsent(name_, {size_bytes_, read}, crc_));
    for (int64_t i = 0; i < std::ssize(blocks_); ++i) cache_.Insert({name_, i}, blocks_[i]);
    return absl::OkStatus();
  }

 private:
  Bucket& bucket_;
  BlockCache& cache_;
  const std::string name_;
  std::vector<std::shared_ptr<const BlockCache::Block>> blocks_;
  int64_t size_bytes_ = 0;
  uint32_t crc_ = 0;
};

class BucketBlobStore final : public BlobStore {
 public:
  BucketBlobStore(std::unique_ptr<Bucket> bucket, std::string directory, Descriptor cache_file,
                  int64_t cache_bytes, Metrics& metrics)
      : bucket_(std::move(bucket)),
        directory_(std::move(directory)),
        objects_(*bucket_, std::move(cache_file), cache_bytes, metrics) {}

  absl::StatusOr<std::unique_ptr<BlobWriter>> Create(const std::string& name, Reserve) override {
    if (!name.starts_with(kPackFolder)) return std::make_unique<RecordUpload>(*bucket_, name);
    return std::make_unique<PackUpload>(*bucket_, objects_.cache(), name);
  }

  absl::StatusOr<std::unique_ptr<ReadableFile>> Open(const std::string& name) override {
    return objects_.Open(name);
  }

  absl::StatusOr<std::unique_ptr<ReadableFile>> OpenKnown(const std::string& pack) override {
    return objects_.OpenKnown(pack);
  }

  std::unique_ptr<Prefetcher> NewPrefetcher() override { return objects_.NewPrefetcher(); }

  absl::StatusOr<std::vector<FileInfo>> List(std::string_view folder) override {
    ASSIGN_OR_RETURN(std::vector<FileInfo> blobs, bucket_->List(folder));
    std::ranges::sort(blobs, {}, &FileInfo::name);
    return blobs;
  }

  absl::Status Delete(const std::string& name) override {
    objects_.Forget(name);
    return bucket_->Delete(name);
  }

  absl::StatusOr<Space> GetSpace() override { return PosixFileSystem().GetSpace(directory_); }
  absl::Status Health() override { return absl::OkStatus(); }
  const Waits& waits() const override { return bucket_->waits(); }
  int64_t pack_bytes() const override { return kBucketPackBytes; }

 private:
  const std::unique_ptr<Bucket> bucket_;
  const std::string directory_;
  CachedObjects objects_;
};

// Without them, a replaced server could overwrite the log of its successor.
absl::Status CheckConditionalPuts(Bucket& bucket, const std::string& url) {
  const std::string text = fmt::format("Shardkeep store {:016x}\n", RandomId());
  for (int puts = 0; puts < 2; ++puts) {
    const absl::Status put = bucket.PutIfAbsent(kProbe, HttpBody::Of(text));
    if (absl::IsAlreadyExists(put)) return absl::OkStatus();
    RETURN_IF_ERROR(put);
  }
  return Error(absl::StatusCode::kFailedPrecondition,
               "the object store {} does not honour conditional PUTs (If-None-Match), so it cannot "
               "hold a store safely",
               url);
}

}  // namespace

absl::StatusOr<std::unique_ptr<BlobStore>> OpenBucketBlobStore(const BucketOptions& options,
                                                               const std::string& directory,
                                                               Metrics& metrics) {
  if (std::error_code ignored; std::filesystem::exists(directory + "/log", ignored)) {
    return InvalidArgument("{} holds a local store; with --object-store, give another --data-dir",
                           Quote(WithRealPaths(directory)));
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Bucket> bucket, Bucket::Open(options, metrics));
  RETURN_IF_ERROR(CheckConditionalPuts(*bucket, options.url));
  if (const std::string warning = bucket->VersioningWarning(); !warning.empty()) {
    Log(Level::kWarning, warning);
  }
  ASSIGN_OR_RETURN(Descriptor cache,
                   Descriptor::Open(directory + "/cache", O_RDWR | O_CREAT | O_TRUNC));
  ASSIGN_OR_RETURN(const Space space, PosixFileSystem().GetSpace(directory));
  // The catalog shares the disk.
  const int64_t cache_bytes = std::min(options.cache_bytes, space.free_bytes / 8 * 7);
  if (cache_bytes < options.cache_bytes) {
    Log(Level::kWarning, "the disk has room only for a smaller cache", {{"bytes", cache_bytes}});
  }
  return std::make_unique<BucketBlobStore>(std::move(bucket), directory, std::move(cache),
                                           cache_bytes, metrics);
}

absl::StatusOr<std::string> BucketId(BlobStore& blobs) {
  ASSIGN_OR_RETURN(const std::unique_ptr<ReadableFile> probe, blobs.Open(kProbe));
  std::string text(std::min(probe->size_bytes(), kMaxProbeBytes), '\0');
  RETURN_IF_ERROR(probe->ReadOnce(0, AsMutableBytes(text)));
  return text;
}

}  // namespace shardkeep::server
