#include "client/formats/input_file.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>

#include "common/owned_fd.h"
#include "common/status.h"
#include "common/strided.h"

namespace shardkeep::internal {
namespace {

constexpr std::string_view kLfsPointer = "version https://git-lfs.github.com/spec/";

bool SameVersion(const struct stat& a, const struct stat& b) {
  return a.st_ino == b.st_ino && a.st_size == b.st_size && a.st_mtim.tv_sec == b.st_mtim.tv_sec &&
         a.st_mtim.tv_nsec == b.st_mtim.tv_nsec;
}

absl::Status Changed(const Path& path) {
  return InFile(path, Error(absl::StatusCode::kAborted, "changed while it was being read"));
}

}  // namespace

absl::StatusOr<InputFile> InputFile::Open(const Path& path) {
  ASSIGN_OR_RETURN(InputFile file, OpenAsItIs(path));
  if (!file.is_lfs_pointer()) return file;
  return InFile(path, InvalidArgument("a Git LFS pointer is in place of the file's contents; "
                                      "fetch them with 'git lfs pull'"));
}

absl::StatusOr<InputFile> InputFile::OpenAsItIs(const Path& path) {
  Opened opened{.path = path, .status = {}};
  if (stat(path.c_str(), &opened.status) != 0) return FileError(path, "open", errno);
  if (!S_ISREG(opened.status.st_mode)) return InFile(path, InvalidArgument("not a regular file"));

  InputFile file(std::move(opened));
  ASSIGN_OR_RETURN(const std::string start, file.ReadText(0, std::ssize(kLfsPointer)));
  file.is_lfs_pointer_ = start == kLfsPointer;
  return file;
}

absl::Status InputFile::WhileUnchanged(const auto& read) const {
  const OwnedFd file(open(path().c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file.is_open()) return FileError(path(), "open", errno);
  const auto check = [&] {
    struct stat now = {};
    if (fstat(file.number(), &now) != 0) return FileError(path(), "read", errno);
    return SameVersion(now, opened_->status) ? absl::OkStatus() : Changed(path());
  };
  RETURN_IF_ERROR(check());
  RETURN_IF_ERROR(read(file.number()));
  return check();
}

absl::Status InputFile::Read(int64_t offset_bytes, MutableBytes bytes) const {
  return WhileUnchanged([&](int file) {
    while (!bytes.empty()) {
      const ssize_t count = pread(file, bytes.data(), bytes.size(), offset_bytes);
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) return FileError(path(), "read", errno);
      if (count == 0) return Changed(path());
      bytes = bytes.subspan(count);
      offset_bytes += count;
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<std::string> InputFile::ReadText(int64_t offset_bytes, int64_t max_bytes) const {
  std::string text(std::clamp<int64_t>(size_bytes() - offset_bytes, 0, max_bytes), '\0');
  RETURN_IF_ERROR(Read(offset_bytes, AsMutableBytes(text)));
  return text;
}

// A class and not a lambda, so that PlaceOf can recognise it.
struct InputFile::Fetcher {
  InputFile file;
  Strides strides;
  int64_t offset_bytes;

  absl::Status operator()(const Box& region, MutableBytes bytes) const {
    if (const auto dense = strides.DenseOffset(region)) {
      return file.Read(offset_bytes + *dense, bytes);
    }
    // Scattered elements, such as a transposed tensor's, would take a system call each. The
    // mapping is dropped at once so that its pages do not pile up in this process.
    return file.WhileUnchanged([&](int number) {
      void* start = mmap(nullptr, file.size_bytes(), PROT_READ, MAP_SHARED, number, 0);
      if (start == MAP_FAILED) return FileError(file.path(), "map", errno);
      strides.Gather(static_cast<const std::byte*>(start) + offset_bytes, region, bytes.data());
      munmap(start, file.size_bytes());
      return absl::OkStatus();
    });
  }
};

SaveShard InputFile::Shard(const Box& box, DType dtype, int64_t offset_bytes,
                           const Dims& strides_bytes) const {
  const Strides strides(box.sizes, ElementBytes(dtype), strides_bytes);
  return {.box = box, .fetch = Fetcher{*this, strides, offset_bytes}};
}

std::optional<InputFile::Place> InputFile::PlaceOf(const SaveShard& shard) {
  const auto* fetcher = shard.fetch.target<Fetcher>();
  if (fetcher == nullptr || !fetcher->strides.DenseOffset(Box::Whole(shard.box.sizes))) {
    return std::nullopt;
  }
  return Place{fetcher->file, fetcher->offset_bytes};
}

}  // namespace shardkeep::internal
