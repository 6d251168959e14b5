#include "server/storage/descriptor.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <filesystem>
#include <system_error>

#include "common/file_writes.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::server {
namespace {

constexpr std::string_view kPinned = "/proc/self/fd/";

}  // namespace

std::string WithRealPaths(std::string text) {
  for (size_t at = 0; (at = text.find(kPinned, at)) != std::string::npos; ++at) {
    const size_t length = text.find_first_not_of("0123456789", at + kPinned.size()) - at;
    std::error_code error;
    const std::string real = std::filesystem::read_symlink(text.substr(at, length), error);
    if (!error) text.replace(at, length, real);
  }
  return text;
}

absl::Status ErrnoError(std::string_view verb, const std::string& path, int error) {
  // Not absl::ErrnoToStatusCode: its codes for other errors would tell clients to retry, or that
  // their own request or token was at fault.
  absl::StatusCode code = absl::StatusCode::kInternal;
  if (error == ENOENT) code = absl::StatusCode::kNotFound;
  if (error == EEXIST) code = absl::StatusCode::kAlreadyExists;
  if (error == ENOSPC || error == EDQUOT) code = absl::StatusCode::kResourceExhausted;
  if (error == EMFILE || error == ENFILE) code = absl::StatusCode::kUnavailable;
  return Error(code, "cannot {} {}: {}", verb, Printable(WithRealPaths(path)),
               std::generic_category().message(error));
}

absl::StatusOr<Descriptor> Descriptor::Open(const std::string& path, int flags) {
  const int fd = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (fd < 0) return ErrnoError("open", path);
  return Descriptor(fd, path);
}

absl::Status Descriptor::TryLock() const {
  if (flock(get(), LOCK_EX | LOCK_NB) == 0) return absl::OkStatus();
  if (errno != EWOULDBLOCK) return ErrnoError("lock", path_);
  return absl::FailedPreconditionError("it is locked");
}

absl::StatusOr<struct stat> Descriptor::Examine() const {
  struct stat info{};
  RETURN_IF_ERROR(Checked(fstat(get(), &info), "examine", path_));
  return info;
}

std::string Descriptor::PinnedPath() const { return fmt::format("{}{}", kPinned, get()); }

absl::Status Descriptor::ReadAt(int64_t offset_bytes, MutableBytes out) const {
  while (!out.empty()) {
    const ssize_t got = pread(get(), out.data(), out.size(), offset_bytes);
    if (got == 0) return Damaged("{} is cut short", Printable(WithRealPaths(path())));
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) return ErrnoError("read", path());
    out = out.subspan(got);
    offset_bytes += got;
  }
  return absl::OkStatus();
}

absl::Status Descriptor::WriteAt(int64_t offset_bytes, Bytes bytes) const {
  const int error = shardkeep::WriteAt(get(), offset_bytes, bytes);
  return error == 0 ? absl::OkStatus() : ErrnoError("write", path(), error);
}

}  // namespace shardkeep::server
