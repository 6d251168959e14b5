// Immutable named objects: everything that must outlive the server is one of these.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/base/waits.h"
#include "server/storage/file_system.h"

namespace shardkeep::server {

// Dropping a writer before Commit leaves nothing behind.
class BlobWriter {
 public:
  // Puts the next bytes in the whole of its argument.
  using Fill = absl::FunctionRef<absl::Status(MutableBytes)>;

  virtual ~BlobWriter() = default;
  virtual absl::Status Append(Bytes bytes) = 0;
  // Appends up to kMaxFrameBytes that `fill` gives, in one call or several. It saves a copy where
  // the writer has a buffer of its own.
  virtual absl::Status AppendFrom(size_t length_bytes, Fill fill) {
    const std::shared_ptr<std::byte[]> buffer = TakeFrameBuffer();
    const absl::Status filled = fill({buffer.get(), length_bytes});
    return filled.ok() ? Append({buffer.get(), length_bytes}) : filled;
  }
  // Makes the blob visible, whole and durable, unless its name is taken (ALREADY_EXISTS). After
  // Reason::kReadOnly or kObjectStore the blob may exist, now or later; after any other error this
  // call did not and will not create it.
  virtual absl::Status Commit() = 0;
};

// Fetches ahead of one reader, from storage that is slow to answer. Use it from one thread.
class Prefetcher {
 public:
  virtual ~Prefetcher() = default;
  // The reader will want these bytes, after those that it named before.
  virtual void Expect(const std::string& pack, int64_t offset_bytes, int64_t length_bytes) = 0;
  // The reader is about to read from here.
  virtual void Reach(const std::string& pack, int64_t offset_bytes) = 0;
};

// Whether a write may use the space that is held back so that a full store can still be emptied.
enum class Reserve { kKeep, kMayUse };

// Names are FOLDER/FILE, as made by blob_names.h. Thread-safe.
class BlobStore {
 public:
  virtual ~BlobStore() = default;

  virtual absl::StatusOr<std::unique_ptr<BlobWriter>> Create(const std::string& name,
                                                             Reserve reserve) = 0;
  virtual absl::StatusOr<std::unique_ptr<ReadableFile>> Open(const std::string& name) = 0;
  // The same, but it may trust that a pack which it has seen is still there. A read then finds out.
  virtual absl::StatusOr<std::unique_ptr<ReadableFile>> OpenKnown(const std::string& pack) {
    return Open(pack);
  }
  // Null if the storage needs none.
  virtual std::unique_ptr<Prefetcher> NewPrefetcher() { return nullptr; }
  // The full names in a folder, in ascending order.
  virtual absl::StatusOr<std::vector<FileInfo>> List(std::string_view folder) = 0;
  // OK if the blob is absent. A power loss may bring it back, whole.
  virtual absl::Status Delete(const std::string& name) = 0;
  // Of the local disk.
  virtual absl::StatusOr<Space> GetSpace() = 0;
  // OK, or the fault (Reason::kReadOnly) since which every write and deletion is refused.
  virtual absl::Status Health() = 0;
  // The requests that the storage has yet to answer.
  virtual const Waits& waits() const = 0;
  // The size that suits a pack here.
  virtual int64_t pack_bytes() const = 0;
};

}  // namespace shardkeep::server
