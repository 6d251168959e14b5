// A new file, written from start to end, and in the background.
//
// It goes straight to the disk where the file system allows. The bytes must be synced anyway, and
// passing them through the page cache is slower and evicts what others are using.
#pragma once

#include <array>
#include <cstdint>
#include <future>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/formats/paths.h"
#include "common/bytes.h"
#include "common/owned_fd.h"

namespace shardkeep::internal {

// After an error it can only be dropped.
class OutputFile {
 public:
  // Takes the space for `size_bytes` at once, so that a full disk shows before the work is done.
  static absl::StatusOr<std::unique_ptr<OutputFile>> Create(const Path& path, int64_t size_bytes,
                                                            int64_t max_part_bytes,
                                                            bool executable = false);

  // Has `fill` put the next part, of `bytes`, in the memory that the disk will take it from.
  absl::Status Append(int64_t bytes, absl::FunctionRef<absl::Status(MutableBytes)> fill);
  // A copy, of any size.
  absl::Status Append(Bytes bytes);

  // All of the size has been appended. OK means that the contents are durable.
  absl::Status Close();

 private:
  struct Buffer {
    HugePages memory;
    std::future<absl::Status> written;  // Its destructor waits.

    absl::Status Wait() { return written.valid() ? written.get() : absl::OkStatus(); }
  };

  OutputFile(Path path, OwnedFd file, int64_t size_bytes, int64_t max_part_bytes);
  // Starts to write the whole blocks that are buffered, and moves the rest to the next buffer.
  absl::Status Flush();
  absl::Status WriteAt(int64_t offset, Bytes bytes) const;

  const Path path_;
  const OwnedFd file_;
  const int64_t size_bytes_;
  const int64_t max_part_bytes_;
  const int64_t buffer_bytes_;
  std::array<Buffer, 3> buffers_;  // The first is being filled.
  int64_t buffered_bytes_ = 0;
  int64_t flushed_bytes_ = 0;
};

}  // namespace shardkeep::internal
