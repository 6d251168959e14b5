#include "client/formats/export/output_file.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>

#include "common/file_writes.h"
#include "common/status.h"

namespace shardkeep::internal {
namespace {

constexpr int64_t kBlockBytes = kPageAlignment;

}  // namespace

OutputFile::OutputFile(Path path, OwnedFd file, int64_t size_bytes, int64_t max_part_bytes)
    : path_(std::move(path)),
      file_(std::move(file)),
      size_bytes_(size_bytes),
      max_part_bytes_(max_part_bytes),
      buffer_bytes_(std::min(size_bytes, max_part_bytes) + kBlockBytes) {
  for (Buffer& buffer : buffers_) buffer.memory = AllocateHugePages(buffer_bytes_);
}

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const Path& path, int64_t size_bytes,
                                                               int64_t max_part_bytes,
                                                               bool executable) {
  const mode_t mode = executable ? 0777 : 0666;
  OwnedFd file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!file.is_open()) return FileError(path, "create", errno);
  // Any other failure is of a file system that cannot reserve space, or will recur in a write.
  if (fallocate(file.number(), 0, 0, size_bytes) != 0 && (errno == ENOSPC || errno == EDQUOT)) {
    return FileError(path, "write", errno);
  }
  BypassPageCache(file.number());
  return std::unique_ptr<OutputFile>(
      new OutputFile(path, std::move(file), size_bytes, max_part_bytes));
}

absl::Status OutputFile::Append(int64_t bytes, absl::FunctionRef<absl::Status(MutableBytes)> fill) {
  CHECK(bytes <= max_part_bytes_ && flushed_bytes_ + buffered_bytes_ + bytes <= size_bytes_);
  if (buffered_bytes_ + bytes > buffer_bytes_) RETURN_IF_ERROR(Flush());
  const MutableBytes part(buffers_[0].memory.get() + buffered_bytes_, bytes);
  buffered_bytes_ += bytes;
  return fill(part);
}

absl::Status OutputFile::Append(Bytes bytes) {
  while (!bytes.empty()) {
    RETURN_IF_ERROR(Append(std::min(std::ssize(bytes), max_part_bytes_), [&](MutableBytes part) {
      CopyBytes(bytes.first(part.size()), part.data());
      bytes = bytes.subspan(part.size());
      return absl::OkStatus();
    }));
  }
  return absl::OkStatus();
}

absl::Status OutputFile::Flush() {
  const Bytes buffered(buffers_[0].memory.get(), buffered_bytes_);
  const Bytes blocks = buffered.first(buffered_bytes_ / kBlockBytes * kBlockBytes);
  buffers_[0].written =
      std::async(std::launch::async, &OutputFile::WriteAt, this, flushed_bytes_, blocks);
  flushed_bytes_ += std::ssize(blocks);
  buffered_bytes_ -= std::ssize(blocks);

  std::ranges::rotate(buffers_, buffers_.begin() + 1);
  RETURN_IF_ERROR(buffers_[0].Wait());
  CopyBytes(buffered.subspan(blocks.size()), buffers_[0].memory.get());
  return absl::OkStatus();
}

absl::Status OutputFile::WriteAt(int64_t offset, Bytes bytes) const {
  const int error = shardkeep::WriteAt(file_.number(), offset, bytes);
  return error == 0 ? absl::OkStatus() : FileError(path_, "write", error);
}

absl::Status OutputFile::Close() {
  CHECK(flushed_bytes_ + buffered_bytes_ == size_bytes_);
  RETURN_IF_ERROR(Flush());
  for (Buffer& buffer : buffers_) RETURN_IF_ERROR(buffer.Wait());
  RETURN_IF_ERROR(WriteAt(flushed_bytes_, Bytes(buffers_[0].memory.get(), buffered_bytes_)));
  buffers_ = {};
  return fsync(file_.number()) == 0 ? absl::OkStatus() : FileError(path_, "write", errno);
}

}  // namespace shardkeep::internal
