// A new file, written from start to end.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "client/formats/paths.h"
#include "common/bytes.h"
#include "common/owned_fd.h"

namespace shardkeep {

class OutputFile {
 public:
  static absl::StatusOr<OutputFile> Create(const Path& path);

  // Also starts the disk on these bytes, so that little is left for the final sync.
  absl::Status Append(Bytes bytes);

  // OK means that the contents are durable.
  absl::Status Close();

  int64_t size_bytes() const { return size_bytes_; }

 private:
  OutputFile(Path path, OwnedFd file) : path_(std::move(path)), file_(std::move(file)) {}

  Path path_;
  OwnedFd file_;
  int64_t size_bytes_ = 0;
};

}  // namespace shardkeep
