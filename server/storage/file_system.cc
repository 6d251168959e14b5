#include "server/storage/file_system.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <filesystem>
#include <system_error>
#include <utility>

#include "common/status.h"
#include "server/storage/descriptor.h"

namespace shardkeep::server {
namespace {

class PosixWritableFile final : public WritableFile {
 public:
  explicit PosixWritableFile(Descriptor file) : file_(std::move(file)) {
    BypassPageCache(file_.get());
  }

  absl::Status Append(Bytes bytes) override {
    RETURN_IF_ERROR(file_.WriteAt(size_bytes_, bytes));
    size_bytes_ += std::ssize(bytes);
    return absl::OkStatus();
  }

  absl::Status Sync() override { return Checked(fdatasync(file_.get()), "sync", file_.path()); }

 private:
  Descriptor file_;
  int64_t size_bytes_ = 0;
};

class PosixReadableFile final : public ReadableFile {
 public:
  PosixReadableFile(Descriptor file, int64_t size_bytes)
      : file_(std::move(file)), size_bytes_(size_bytes) {}

  int64_t size_bytes() const override { return size_bytes_; }

  absl::Status ReadAt(int64_t offset_bytes, MutableBytes out) const override {
    return file_.ReadAt(offset_bytes, out);
  }

  std::optional<Bytes> ReadDirect(int64_t offset_bytes, size_t length_bytes,
                                  MutableBytes room) const override {
    const absl::StatusOr<Descriptor> direct = Descriptor::Open(file_.path(), O_RDONLY | O_DIRECT);
    if (!direct.ok()) return std::nullopt;
    const size_t lead_bytes = offset_bytes % kPageAlignment;
    const size_t pages_bytes = WholePages(lead_bytes + length_bytes);
    CHECK(pages_bytes <= room.size());
    const ssize_t got = pread(direct->get(), room.data(), pages_bytes, offset_bytes - lead_bytes);
    if (std::cmp_less(got, lead_bytes + length_bytes)) return std::nullopt;
    return room.subspan(lead_bytes, length_bytes);
  }

  void DropCache() const override { posix_fadvise(file_.get(), 0, 0, POSIX_FADV_DONTNEED); }
  int descriptor() const override { return file_.get(); }

 private:
  Descriptor file_;
  int64_t size_bytes_;
};

class PosixDirectory final : public Directory {
 public:
  explicit PosixDirectory(Descriptor file) : file_(std::move(file)) {}

  absl::Status Sync() override { return Checked(fsync(file_.get()), "sync", file_.path()); }

 private:
  Descriptor file_;
};

class Posix final : public FileSystem {
 public:
  absl::StatusOr<std::unique_ptr<WritableFile>> Create(const std::string& path) override {
    ASSIGN_OR_RETURN(Descriptor file, Descriptor::Open(path, O_WRONLY | O_CREAT | O_EXCL));
    return std::make_unique<PosixWritableFile>(std::move(file));
  }

  absl::StatusOr<std::unique_ptr<ReadableFile>> Open(const std::string& path) override {
    ASSIGN_OR_RETURN(Descriptor file, Descriptor::Open(path, O_RDONLY));
    ASSIGN_OR_RETURN(const struct stat info, file.Examine());
    posix_fadvise(file.get(), 0, 0, POSIX_FADV_SEQUENTIAL);  // Doubles the read-ahead.
    return std::make_unique<PosixReadableFile>(std::move(file), info.st_size);
  }

  absl::Status Link(const std::string& path, const std::string& new_path) override {
    return Checked(link(path.c_str(), new_path.c_str()), "create", new_path);
  }

  absl::Status Remove(const std::string& path) override {
    return Checked(unlink(path.c_str()), "remove", path);
  }

  absl::StatusOr<std::vector<FileInfo>> List(const std::string& directory) override {
    std::vector<FileInfo> files;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(directory, error), end; !error && entry != end;
         entry.increment(error)) {
      struct stat info{};
      if (stat(entry->path().c_str(), &info) != 0 && errno != ENOENT) {
        return ErrnoError("examine", entry->path());
      }
      if (S_ISREG(info.st_mode)) files.push_back({entry->path().filename(), info.st_size});
    }
    if (error) return ErrnoError("list", directory, error.value());
    return files;
  }

  absl::Status MakeDirectory(const std::string& directory) override {
    if (mkdir(directory.c_str(), 0777) == 0 || errno == EEXIST) return absl::OkStatus();
    return ErrnoError("create", directory);
  }

  absl::StatusOr<std::unique_ptr<Directory>> OpenDirectory(const std::string& directory) override {
    ASSIGN_OR_RETURN(Descriptor file, Descriptor::Open(directory, O_RDONLY | O_DIRECTORY));
    return std::make_unique<PosixDirectory>(std::move(file));
  }

  absl::StatusOr<Space> GetSpace(const std::string& directory) override {
    struct statvfs info{};
    RETURN_IF_ERROR(Checked(statvfs(directory.c_str(), &info), "examine", directory));
    return Space{static_cast<int64_t>(info.f_blocks * info.f_frsize),
                 static_cast<int64_t>(info.f_bavail * info.f_frsize)};
  }
};

}  // namespace

absl::Status FileSystem::SyncDirectory(const std::string& directory) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Directory> opened, OpenDirectory(directory));
  return opened->Sync();
}

FileSystem& PosixFileSystem() {
  static Posix posix;
  return posix;
}

}  // namespace shardkeep::server
