// Owned file descriptors, and errno as a status.
#pragma once

#include <sys/stat.h>

#include <cerrno>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "common/bytes.h"
#include "common/owned_fd.h"

namespace shardkeep::server {

// `text`, with the directory's present name in place of each Descriptor::PinnedPath.
std::string WithRealPaths(std::string text);

// "cannot VERB PATH: reason".
absl::Status ErrnoError(std::string_view verb, const std::string& path, int error = errno);

// For system calls that return 0 on success.
inline absl::Status Checked(int result, std::string_view verb, const std::string& path) {
  return result == 0 ? absl::OkStatus() : ErrnoError(verb, path);
}

class Descriptor {
 public:
  // Always close-on-exec.
  static absl::StatusOr<Descriptor> Open(const std::string& path, int flags);

  // Takes an exclusive lock, until this is destroyed. FAILED_PRECONDITION if another process has
  // any lock on the file.
  absl::Status TryLock() const;

  absl::StatusOr<struct stat> Examine() const;
  // Whether the path that it was opened by still leads to it.
  bool IsInPlace() const { return fd_.IsAt(path_); }
  // A path that leads to this very file while this object lives, whatever becomes of its name.
  std::string PinnedPath() const;

  // Fills all of `out`. Reading past the end is DATA_LOSS.
  absl::Status ReadAt(int64_t offset_bytes, MutableBytes out) const;
  absl::Status WriteAt(int64_t offset_bytes, Bytes bytes) const;

  int get() const { return fd_.number(); }
  const std::string& path() const { return path_; }

 private:
  Descriptor(int fd, std::string path) : fd_(fd), path_(std::move(path)) {}

  OwnedFd fd_;
  std::string path_;
};

}  // namespace shardkeep::server
