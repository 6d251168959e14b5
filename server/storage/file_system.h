// The file operations that the local blob store needs. Tests replace them to inject faults.
//
// A missing path is NOT_FOUND, an existing one ALREADY_EXISTS, and a full disk RESOURCE_EXHAUSTED.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/bytes.h"
#include "common/file_writes.h"

namespace shardkeep::server {

class WritableFile {
 public:
  virtual ~WritableFile() = default;
  // Page-aligned bytes bypass the page cache where the file system allows, until the first append
  // that is not whole pages.
  virtual absl::Status Append(Bytes bytes) = 0;
  // Makes the contents durable, but not the file's name.
  virtual absl::Status Sync() = 0;
};

// Thread-safe. Once its name is removed, a read either works as before or is NOT_FOUND.
class ReadableFile {
 public:
  virtual ~ReadableFile() = default;
  virtual int64_t size_bytes() const = 0;
  // Fills all of `out`, or fails. Reading past the end is DATA_LOSS.
  virtual absl::Status ReadAt(int64_t offset_bytes, MutableBytes out) const = 0;
  // The same, for bytes that are not worth caching.
  virtual absl::Status ReadOnce(int64_t offset_bytes, MutableBytes out) const {
    return ReadAt(offset_bytes, out);
  }
  // Reads from the disk straight into `room`, and returns where in it the bytes lie. `room` is
  // page-aligned, with two pages to spare. If that cannot be done, for any reason, use ReadAt.
  virtual std::optional<Bytes> ReadDirect(int64_t /*offset_bytes*/, size_t /*length_bytes*/,
                                          MutableBytes /*room*/) const {
    return std::nullopt;
  }
  // Drops any cached copy, so that the next read shows what is really stored.
  virtual void DropCache() const {}
  // A read-only descriptor of the file that may be lent to a client, or -1.
  virtual int descriptor() const { return -1; }
};

class Directory {
 public:
  virtual ~Directory() = default;
  // Makes the names in it durable.
  virtual absl::Status Sync() = 0;
};

struct FileInfo {
  std::string name;
  int64_t size_bytes = 0;
};

struct Space {
  int64_t capacity_bytes = 0;
  int64_t free_bytes = 0;
};

// Thread-safe. A change to a directory is durable only after that has been synced.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  virtual absl::StatusOr<std::unique_ptr<WritableFile>> Create(const std::string& path) = 0;
  virtual absl::StatusOr<std::unique_ptr<ReadableFile>> Open(const std::string& path) = 0;
  // Gives a file a second name, unless that name is taken.
  virtual absl::Status Link(const std::string& path, const std::string& new_path) = 0;
  virtual absl::Status Remove(const std::string& path) = 0;
  // The regular files, by their names within the directory.
  virtual absl::StatusOr<std::vector<FileInfo>> List(const std::string& directory) = 0;
  // The parent must exist. OK if the directory does.
  virtual absl::Status MakeDirectory(const std::string& directory) = 0;
  virtual absl::StatusOr<std::unique_ptr<Directory>> OpenDirectory(
      const std::string& directory) = 0;
  virtual absl::StatusOr<Space> GetSpace(const std::string& directory) = 0;

  // For callers to whom a failure to open it and a failure to sync it are alike.
  absl::Status SyncDirectory(const std::string& directory);
};

FileSystem& PosixFileSystem();

}  // namespace shardkeep::server
