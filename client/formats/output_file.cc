#include "client/formats/output_file.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>

#include "common/status.h"

namespace shardkeep {

absl::StatusOr<OutputFile> OutputFile::Create(const Path& path) {
  OwnedFd file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file.is_open()) return FileError(path, "create", errno);
  OutputFile output(path, std::move(file));
  output.SetDirect(true);
  return output;
}

void OutputFile::SetDirect(bool direct) {
  direct_ = fcntl(file_.number(), F_SETFL, direct ? O_DIRECT : 0) == 0 && direct;
}

absl::Status OutputFile::Append(Bytes bytes) {
  while (!bytes.empty()) {
    const size_t count = std::min(bytes.size(), kBufferBytes - buffered_bytes_);
    CopyBytes(bytes.first(count), buffer_.get() + buffered_bytes_);
    bytes = bytes.subspan(count);
    buffered_bytes_ += count;
    size_bytes_ += static_cast<int64_t>(count);
    if (buffered_bytes_ == kBufferBytes) RETURN_IF_ERROR(Flush());
  }
  return absl::OkStatus();
}

absl::Status OutputFile::Flush() {
  Bytes bytes(buffer_.get(), std::exchange(buffered_bytes_, 0));
  while (!bytes.empty()) {
    const ssize_t count = write(file_.number(), bytes.data(), bytes.size());
    if (count >= 0) {
      bytes = bytes.subspan(count);
    } else if (errno == EINVAL && direct_) {  // It wants another alignment.
      SetDirect(false);
    } else if (errno != EINTR) {
      return FileError(path_, "write", errno);
    }
  }
  return absl::OkStatus();
}

absl::Status OutputFile::Close() {
  SetDirect(false);
  RETURN_IF_ERROR(Flush());
  if (fsync(file_.number()) != 0) return FileError(path_, "write", errno);
  file_.Close();
  return absl::OkStatus();
}

}  // namespace shardkeep
