// Owns a file descriptor.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <utility>

namespace shardkeep {

class OwnedFd {
 public:
  // Takes what open() returned, even -1.
  explicit OwnedFd(int number) : number_(number) {}
  OwnedFd(OwnedFd&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  OwnedFd& operator=(OwnedFd&&) = delete;
  ~OwnedFd() { Close(); }

  bool is_open() const { return number_ >= 0; }
  int number() const { return number_; }
  // The caller then owns it.
  int Release() { return std::exchange(number_, -1); }
  void Close() {
    if (is_open()) close(std::exchange(number_, -1));
  }

  // False only if it is certain that `path` no longer leads to this file.
  bool IsAt(const std::string& path) const {
    struct stat ours{};
    struct stat named{};
    if (fstat(number_, &ours) != 0 || stat(path.c_str(), &named) != 0) {
      return errno != ENOENT && errno != ENOTDIR && errno != ESTALE;
    }
    return ours.st_dev == named.st_dev && ours.st_ino == named.st_ino;
  }

 private:
  int number_;
};

}  // namespace shardkeep
