#include "server/storage/descriptor.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <system_error>

#include "common/status.h"
#include "common/text.h"

namespace shardkeep {

absl::Status ErrnoError(std::string_view verb, const std::string& path, int error) {
  // Not absl::ErrnoToStatusCode: its codes for other errors would tell clients to retry, or that
  // their own request or token was at fault.
  absl::StatusCode code = absl::StatusCode::kInternal;
  if (error == ENOENT) code = absl::StatusCode::kNotFound;
  if (error == EEXIST) code = absl::StatusCode::kAlreadyExists;
  if (error == ENOSPC || error == EDQUOT) code = absl::StatusCode::kResourceExhausted;
  if (error == EMFILE || error == ENFILE) code = absl::StatusCode::kUnavailable;
  return Error(code, "cannot {} {}: {}", verb, Printable(path),
               std::generic_category().message(error));
}

absl::StatusOr<Descriptor> Descriptor::Open(const std::string& path, int flags) {
  const int fd = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (fd < 0) return ErrnoError("open", path);
  return Descriptor(fd, path);
}

absl::StatusOr<Descriptor> Descriptor::Lock(const std::string& path) {
  ASSIGN_OR_RETURN(Descriptor file, Open(path, O_RDWR | O_CREAT));
  if (flock(file.get(), LOCK_EX | LOCK_NB) == 0) return file;
  if (errno != EWOULDBLOCK) return ErrnoError("lock", path);
  return Error(absl::StatusCode::kFailedPrecondition, "{} is locked", Printable(path));
}

absl::Status Descriptor::ReadAt(int64_t offset_bytes, MutableBytes out) const {
  while (!out.empty()) {
    const ssize_t got = pread(get(), out.data(), out.size(), offset_bytes);
    if (got == 0) return Damaged("{} is cut short", Printable(path()));
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) return ErrnoError("read", path());
    out = out.subspan(got);
    offset_bytes += got;
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
