// Blobs never change, and one that the store needs as of record N goes only after a later record
// has condemned it or a newer snapshot has replaced it. So a pass over the folders is whole if
// neither happened while it ran. Otherwise another follows, with only the newer blobs left to take.
// What the earlier ones took in vain is garbage that the restored store collects.
#include "server/backup.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "common/status.h"
#include "common/text.h"
#include "server/storage/blob_names.h"
#include "server/storage/descriptor.h"
#include "server/storage/file_system.h"
#include "server/storage/record.h"
#include "shardkeep/v1/storage.pb.h"

namespace shardkeep::server {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxPasses = 100;

// The highest number in kLogFolder or kSnapshotFolder, or 0.
absl::StatusOr<uint64_t> Newest(const fs::path& store, std::string_view folder) {
  ASSIGN_OR_RETURN(const std::vector<FileInfo> files, PosixFileSystem().List(store / folder));
  uint64_t newest = 0;
  for (const FileInfo& file : files) {
    newest = std::max(
        newest, ParseNumberedName(folder, fmt::format("{}/{}", folder, file.name)).value_or(0));
  }
  return newest;
}

// Passes over a blob that has gone, or that has been taken already.
absl::Status TakeBlob(const fs::path& from, const fs::path& to) {
  if (link(from.c_str(), to.c_str()) == 0 || errno == EEXIST) return absl::OkStatus();
  std::error_code error;
  fs::copy_file(from, to, error);
  if (!error || error == std::errc::no_such_file_or_directory) return absl::OkStatus();
  return ErrnoError("copy", fmt::format("{} to {}", from.string(), to.string()), error.value());
}

absl::Status TakeBlobs(const fs::path& source, const fs::path& copy, uint64_t through) {
  for (const std::string_view folder : kBlobFolders) {
    RETURN_IF_ERROR(PosixFileSystem().MakeDirectory(copy / folder));
    ASSIGN_OR_RETURN(const std::vector<FileInfo> files, PosixFileSystem().List(source / folder));
    for (const FileInfo& file : files) {
      const std::string name = fmt::format("{}/{}", folder, file.name);
      if (ParseNumberedName(folder, name).value_or(0) > through) continue;
      RETURN_IF_ERROR(TakeBlob(source / name, copy / name));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> CondemnsAfter(const fs::path& source, uint64_t number) {
  for (v1::LogRecord record; !record.has_condemn() && !record.has_compaction();) {
    const std::string name = NumberedName(kLogFolder, ++number);
    const auto file = PosixFileSystem().Open(source / name);
    if (absl::IsNotFound(file.status())) return false;
    RETURN_IF_ERROR(file.status());
    RETURN_IF_ERROR(Annotate(ReadRecord(**file, RecordKind::kLog, &record).status(), name));
  }
  return true;
}

absl::StatusOr<uint64_t> TakeUntilWhole(const fs::path& source, const fs::path& copy) {
  for (int pass = 0; pass < kMaxPasses; ++pass) {
    ASSIGN_OR_RETURN(const uint64_t snapshot, Newest(source, kSnapshotFolder));
    ASSIGN_OR_RETURN(const uint64_t logged, Newest(source, kLogFolder));
    const uint64_t through = std::max(snapshot, logged);
    RETURN_IF_ERROR(TakeBlobs(source, copy, through));
    ASSIGN_OR_RETURN(const bool condemned, CondemnsAfter(source, through));
    ASSIGN_OR_RETURN(const uint64_t snapshot_now, Newest(source, kSnapshotFolder));
    if (!condemned && snapshot_now == snapshot) return through;
  }
  return absl::AbortedError(
      "the store changes faster than it can be copied; back it up to its own file system first");
}

absl::StatusOr<uint64_t> Make(const fs::path& source, const fs::path& partial,
                              const fs::path& whole) {
  ASSIGN_OR_RETURN(const Descriptor directory, Descriptor::Open(partial, O_RDONLY | O_DIRECTORY));
  ASSIGN_OR_RETURN(const uint64_t through, TakeUntilWhole(source, partial));
  RETURN_IF_ERROR(Checked(syncfs(directory.get()), "sync", partial));
  RETURN_IF_ERROR(Checked(std::rename(partial.c_str(), whole.c_str()), "create", whole));
  RETURN_IF_ERROR(PosixFileSystem().SyncDirectory(whole.parent_path()));
  return through;
}

}  // namespace

absl::StatusOr<uint64_t> BackUp(const std::string& source, const std::string& destination) {
  std::error_code error;
  fs::path whole = fs::absolute(destination, error);
  if (!whole.has_filename()) whole = whole.parent_path();
  if (error || fs::exists(whole, error)) {
    return InvalidArgument("{} is not the name for a new directory", Quote(destination));
  }
  const fs::path partial = whole.string() + ".partial";
  if (!fs::create_directory(partial, source, error)) {
    return ErrnoError("create", partial, error ? error.value() : EEXIST);
  }
  absl::StatusOr<uint64_t> through = Make(source, partial, whole);
  if (!through.ok()) fs::remove_all(partial, error);
  return through;
}

}  // namespace shardkeep::server
