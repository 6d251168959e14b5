// A new file, written from start to end.
//
// It goes straight to the disk where the file system allows. The bytes must be synced anyway, and
// passing them through the page cache is slower and evicts what others are using.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "client/formats/paths.h"
#include "common/bytes.h"
#include "common/limits.h"
#include "common/owned_fd.h"

namespace shardkeep {

class OutputFile {
 public:
  static absl::StatusOr<OutputFile> Create(const Path& path);

  absl::Status Append(Bytes bytes);

  // OK means that the contents are durable.
  absl::Status Close();

  int64_t size_bytes() const { return size_bytes_; }

 private:
  static constexpr size_t kBufferBytes = 8 * kMiB;

  OutputFile(Path path, OwnedFd file) : path_(std::move(path)), file_(std::move(file)) {}
  void SetDirect(bool direct);
  absl::Status Flush();

  Path path_;
  OwnedFd file_;
  bool direct_ = false;
  HugePages buffer_ = AllocateHugePages(kBufferBytes);
  size_t buffered_bytes_ = 0;
  int64_t size_bytes_ = 0;
};

}  // namespace shardkeep
