#include "server/check.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <atomic>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/descriptors.h"
#include "common/parallel.h"
#include "common/status.h"
#include "common/text.h"
#include "server/bucket/bucket.h"
#include "server/bucket/bucket_blob_store.h"
#include "server/storage/blob_names.h"
#include "server/storage/descriptor.h"
#include "server/storage/local_blob_store.h"

namespace shardkeep::server {
namespace {

constexpr size_t kRacers = 8;
constexpr size_t kTimedPacks = 4;
constexpr int64_t kTimedPackBytes = 32 * kMiB;
constexpr int64_t kAmpleDescriptors = 16384;
constexpr int64_t kLustreMagic = 0x0BD00BD0;

void Say(std::string_view verdict, std::string_view text) {
  fmt::print("{:<8} {}\n", verdict, text);
  std::fflush(stdout);
}

// Says how one requirement fared, and what to change if it is not met.
absl::Status Require(std::string_view what, const absl::Status& outcome, std::string_view remedy) {
  Say(outcome.ok() ? "ok" : "FAILED", what);
  if (outcome.ok()) return outcome;
  return Error(outcome.code(), "{}\nUnless that names another cause: {}.", Message(outcome),
               remedy);
}

absl::Status PutBlob(BlobStore& blobs, const std::string& name, Bytes bytes) {
  ASSIGN_OR_RETURN(const std::unique_ptr<BlobWriter> writer, blobs.Create(name, Reserve::kKeep));
  for (; !bytes.empty(); bytes = bytes.subspan(std::min<size_t>(bytes.size(), kPieceBytes))) {
    RETURN_IF_ERROR(writer->Append(bytes.first(std::min<size_t>(bytes.size(), kPieceBytes))));
  }
  return writer->Commit();
}

// Past any cache.
absl::Status ExpectBlob(BlobStore& blobs, const std::string& name, Bytes expected) {
  ASSIGN_OR_RETURN(const std::unique_ptr<ReadableFile> file, blobs.Open(name));
  file->DropCache();
  std::string stored(file->size_bytes(), '\0');
  RETURN_IF_ERROR(file->ReadOnce(0, AsMutableBytes(stored)));
  return stored == AsText(expected) ? absl::OkStatus() : Damaged("{} came back changed", name);
}

absl::Status RaceForOneName(BlobStore& blobs, const std::string& name) {
  std::atomic<int> winners = 0;
  std::atomic<size_t> winner = 0;
  RETURN_IF_ERROR(ParallelFor(kRacers, kRacers, [&](size_t racer) {
    const absl::Status put = PutBlob(blobs, name, AsBytes(std::to_string(racer)));
    if (put.ok()) winner = racer;
    winners += put.ok() ? 1 : 0;
    return absl::IsAlreadyExists(put) ? absl::OkStatus() : put;
  }));
  if (winners != 1) return Damaged("{} of {} writers made the same name", winners.load(), kRacers);
  return ExpectBlob(blobs, name, AsBytes(std::to_string(winner)));
}

absl::Status ExpectListed(BlobStore& blobs, size_t count) {
  ASSIGN_OR_RETURN(const std::vector<FileInfo> listed, blobs.List(kLogFolder));
  if (listed.size() == count) return absl::OkStatus();
  return Damaged("a listing has {} names, not {}", listed.size(), count);
}

absl::Status DeleteAndMiss(BlobStore& blobs, const std::string& name) {
  RETURN_IF_ERROR(blobs.Delete(name));
  const absl::Status opened = blobs.Open(name).status();
  if (absl::IsNotFound(opened)) return ExpectListed(blobs, 0);
  return opened.ok() ? Damaged("{} is still there after it was deleted", name) : opened;
}

absl::Status MeasureRates(BlobStore& blobs, std::span<const std::string> names) {
  std::string content;
  for (uint64_t word = RandomId(); std::ssize(content) < kTimedPackBytes;) {
    word = word * 6364136223846793005 + 1;  // So that no storage can compress it.
    content.append(reinterpret_cast<const char*>(&word), sizeof(word));
  }
  const auto rate = [&](const auto& use) -> absl::StatusOr<double> {
    const absl::Time start = absl::Now();
    RETURN_IF_ERROR(ParallelFor(names.size(), names.size(),
                                [&](size_t i) { return use(blobs, names[i], AsBytes(content)); }));
    return static_cast<double>(content.size() * names.size()) / 1e6 /
           absl::ToDoubleSeconds(absl::Now() - start);
  };
  ASSIGN_OR_RETURN(const double written, rate(PutBlob));
  ASSIGN_OR_RETURN(const double read, rate(ExpectBlob));
  Say("rates", fmt::format("{:.0f} MB/s written durably and {:.0f} MB/s read, by {} streams of {}",
                           written, read, names.size(), HumanBytes(kTimedPackBytes)));
  return absl::OkStatus();
}

absl::Status TryBlobs(BlobStore& blobs, bool is_bucket) {
  const std::string record = NumberedName(kLogFolder, 1);
  std::vector<std::string> packs(kTimedPacks);
  for (size_t i = 0; i < kTimedPacks; ++i) packs[i] = fmt::format("{}/{}", kPackFolder, i);
  const absl::Cleanup tidy = [&] {
    packs.push_back(record);
    for (const std::string& name : packs) {
      if (!blobs.Delete(name).ok()) break;
    }
  };
  RETURN_IF_ERROR(Require("exactly one of several writers makes a name",
                          RaceForOneName(blobs, record),
                          is_bucket ? "Use a service whose conditional PUTs are atomic"
                                    : "Use a file system that has hard links and fsync"));
  RETURN_IF_ERROR(Require("a listing shows what was just written", ExpectListed(blobs, 1),
                          "Allow s3:ListBucket, on storage that is strongly consistent"));
  RETURN_IF_ERROR(Require("what is deleted is gone", DeleteAndMiss(blobs, record),
                          "Allow s3:DeleteObject. Only a data server does without"));
  return Require("packs come back as they were written", MeasureRates(blobs, packs),
                 "Make room for 128 MiB, or look at the storage's own log");
}

absl::Status TryLocks(const std::string& directory) {
  ASSIGN_OR_RETURN(const Descriptor first, Descriptor::Open(directory + "/lock", O_RDWR | O_CREAT));
  ASSIGN_OR_RETURN(const Descriptor second, Descriptor::Open(directory + "/lock", O_RDWR));
  RETURN_IF_ERROR(first.TryLock());
  return second.TryLock().ok() ? Damaged("a file was locked twice") : absl::OkStatus();
}

void DescribeDisk(const std::string& directory, bool is_bucket) {
  if (const absl::StatusOr<Space> space = PosixFileSystem().GetSpace(directory); space.ok()) {
    Say("space", fmt::format("{} free of {}", HumanBytes(space->free_bytes),
                             HumanBytes(space->capacity_bytes)));
  }
  struct statfs system{};
  if (is_bucket || statfs(directory.c_str(), &system) != 0) return;
  if (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC) {
    Say("warning", "the directory is in memory, and a reboot empties it; use a disk");
  } else if (system.f_type == OVERLAYFS_SUPER_MAGIC) {
    Say("warning", "the directory is on an overlay, which goes with its container; mount a volume");
  } else if (system.f_type == NFS_SUPER_MAGIC || system.f_type == kLustreMagic) {
    Say("warning", "the directory is on a network file system; see that it is exported with sync");
  }
}

absl::Status TryBucket(BucketOptions options, const std::string& folder, const std::string& cache) {
  Metrics metrics;
  ASSIGN_OR_RETURN(const std::unique_ptr<Bucket> whole, Bucket::Open(options, metrics));
  Say("bucket", whole->Describe());
  const absl::StatusOr<std::string> source = whole->SourceOfCredentials();
  RETURN_IF_ERROR(Require("credentials" + (source.ok() ? " from " + *source : ""), source.status(),
                          "Give it keys, a profile or a role"));
  if (const std::string warning = whole->VersioningWarning(); !warning.empty())
    Say("warning", warning);

  options.url = fmt::format("{}/{}", std::string(absl::StripSuffix(options.url, "/")), folder);
  const auto blobs = OpenBucketBlobStore(options, cache, metrics);
  const absl::Cleanup tidy = [&] {
    if (absl::IsUnavailable(blobs.status())) return;
    if (!whole->Delete(folder + "/" + kProbe).ok()) Say("warning", "left behind: " + options.url);
  };
  RETURN_IF_ERROR(
      Require("it takes a PUT, and refuses a second one of the name", blobs.status(),
              "Check the endpoint and the region, and allow s3:PutObject and s3:GetObject"));
  return TryBlobs(**blobs, /*is_bucket=*/true);
}

}  // namespace

absl::Status CheckStorage(const StoreOptions& options) {
  const std::string folder = fmt::format("check-{:016x}", RandomId());
  // A server would make the directory, on the file system of the nearest folder that exists.
  std::error_code error;
  std::filesystem::path nearest = std::filesystem::absolute(options.directory, error);
  while (nearest.has_relative_path() && !std::filesystem::exists(nearest, error)) {
    nearest = nearest.parent_path();
  }
  const std::string scratch = nearest / folder;
  RETURN_IF_ERROR(Require(Quote(nearest.native()) + " can be written to",
                          PosixFileSystem().MakeDirectory(scratch),
                          "Give another --data-dir, or run as the user who owns this one"));
  const absl::Cleanup tidy = [&] { std::filesystem::remove_all(scratch, error); };
  RETURN_IF_ERROR(Require("files can be locked", TryLocks(scratch),
                          "Mount it with locks, such as with Lustre's flock option"));
  const bool is_bucket = !options.bucket.url.empty();
  DescribeDisk(scratch, is_bucket);
  RaiseDescriptorLimit();
  if (DescriptorLimit() < kAmpleDescriptors) {
    Say("warning", fmt::format("only {} files may be open, and a rank takes up to 9; raise the "
                               "hard limit, as with LimitNOFILE",
                               DescriptorLimit()));
  }
  if (is_bucket) return TryBucket(options.bucket, folder, scratch);
  const auto blobs = OpenLocalBlobStore(PosixFileSystem(), scratch);
  RETURN_IF_ERROR(
      Require("folders can be synced", blobs.status(), "Make room, or use another disk"));
  return TryBlobs(**blobs, /*is_bucket=*/false);
}

}  // namespace shardkeep::server
