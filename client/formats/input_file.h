// A file that is being imported.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/formats/paths.h"
#include "common/bytes.h"
#include "shardkeep/state.h"

namespace shardkeep::internal {

// A regular file as it was when opened: reads fail once it has been changed or replaced, so an
// import never blends two versions. It keeps no descriptor, because a sharded checkpoint can have
// more files than a process may open. Thread-safe and cheap to copy.
class InputFile {
 public:
  // Follows symbolic links. Refuses a Git LFS pointer.
  static absl::StatusOr<InputFile> Open(const Path& path);
  // The same, whatever the file holds.
  static absl::StatusOr<InputFile> OpenAsItIs(const Path& path);

  const Path& path() const { return opened_->path; }
  int64_t size_bytes() const { return opened_->status.st_size; }
  bool is_executable() const { return (opened_->status.st_mode & S_IXUSR) != 0; }
  bool is_lfs_pointer() const { return is_lfs_pointer_; }

  absl::Status Read(int64_t offset_bytes, MutableBytes bytes) const;
  // Shorter than `max_bytes` if the file ends first.
  absl::StatusOr<std::string> ReadText(int64_t offset_bytes, int64_t max_bytes) const;

  // The shard `box`, whose first element is at `offset_bytes`. The caller has checked that all of
  // it lies in the file. Strides are as in SaveShard, and not negative.
  SaveShard Shard(const Box& box, DType dtype, int64_t offset_bytes,
                  const Dims& strides_bytes = {}) const;

  // Where a shard's bytes lie, if Shard made it and they are there in row-major order with no gaps.
  struct Place;
  static std::optional<Place> PlaceOf(const SaveShard& shard);

 private:
  struct Fetcher;
  struct Opened {
    Path path;
    struct stat status;
  };

  explicit InputFile(Opened opened) : opened_(std::make_shared<Opened>(std::move(opened))) {}

  // Calls `read` with a descriptor, and checks that the file is the same before and after.
  absl::Status WhileUnchanged(const auto& read) const;

  std::shared_ptr<const Opened> opened_;
  bool is_lfs_pointer_ = false;
};

struct InputFile::Place {
  InputFile file;
  int64_t offset_bytes;
};

}  // namespace shardkeep::internal
