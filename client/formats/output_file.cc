#include "client/formats/output_file.h"

#include <fcntl.h>

#include <cerrno>

namespace shardkeep {

absl::StatusOr<OutputFile> OutputFile::Create(const Path& path) {
  OwnedFd file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file.is_open()) return FileError(path, "create", errno);
  return OutputFile(path, std::move(file));
}

absl::Status OutputFile::Append(Bytes bytes) {
  const int64_t start = size_bytes_;
  while (!bytes.empty()) {
    const ssize_t count = write(file_.number(), bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return FileError(path_, "write", errno);
    bytes = bytes.subspan(count);
    size_bytes_ += count;
  }
  // Only a hint: Close() reports any failure to write.
  sync_file_range(file_.number(), start, size_bytes_ - start, SYNC_FILE_RANGE_WRITE);
  return absl::OkStatus();
}

absl::Status OutputFile::Close() {
  if (fsync(file_.number()) != 0) return FileError(path_, "write", errno);
  file_.Close();
  return absl::OkStatus();
}

}  // namespace shardkeep
