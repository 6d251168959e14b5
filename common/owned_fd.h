// Owns a file descriptor.
#pragma once

#include <unistd.h>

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
  void Close() {
    if (is_open()) close(std::exchange(number_, -1));
  }

 private:
  int number_;
};

}  // namespace shardkeep
