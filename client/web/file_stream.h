// Making a range of a planned file as it is sent.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <vector>

#include "client/formats/export/outputs.h"
#include "client/web/http.h"
#include "client/web/slice_cursor.h"

namespace shardkeep::internal::web {

// It loads one portion while the one before is read, and gives out no byte of a portion until the
// whole load has passed its digests. The more streams there are, the smaller their portions.
class FileStream {
 public:
  // The slices of `file` point into `checkpoint`.
  FileStream(std::unique_ptr<Checkpoint> checkpoint, Output file, ByteRange range,
             const CallOptions& call);
  ~FileStream();
  FileStream(const FileStream&) = delete;
  FileStream& operator=(const FileStream&) = delete;

  // Fills some of `out`, and says how much. Not after the range's end, nor after a failure.
  absl::StatusOr<size_t> Read(MutableBytes out);

 private:
  // Gives the part of a buffer that is in the range.
  absl::StatusOr<Bytes> LoadPortion(std::vector<std::byte>& buffer);
  void LoadAhead();

  const std::unique_ptr<Checkpoint> checkpoint_;
  const Output file_;
  std::atomic<bool> is_closing_ = false;
  PortionReader reader_;
  SliceCursor cursor_;
  int64_t lead_bytes_ = cursor_.lead_bytes();
  int64_t unloaded_bytes_;
  std::array<std::vector<std::byte>, 2> buffers_;
  size_t portions_ = 0;
  Bytes ready_;
  std::future<absl::StatusOr<Bytes>> ahead_;
};

}  // namespace shardkeep::internal::web
