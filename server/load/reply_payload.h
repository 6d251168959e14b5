// The bytes of one reply to a batch of reads, gathered without copying them.
#pragma once

#include <memory>
#include <vector>

#include "server/storage/file_system.h"
#include "transport/frame.h"

namespace shardkeep::server {

// Each Add puts bytes after those that came before.
class ReplyPayload {
 public:
  // Where bytes can be put for AddFromRoom. All of them together fit in kMaxFrameBytes.
  MutableBytes Room(size_t bytes);
  void AddFromRoom(size_t bytes);
  void Add(Bytes bytes, std::shared_ptr<const void> owner);
  // Leaves the bytes in the file, for the transport to send from there. False, and nothing is
  // added, if that is not possible.
  bool AddFromFile(const std::shared_ptr<const ReadableFile>& file, int64_t offset_bytes,
                   size_t bytes);

  Outbound After(const google::protobuf::MessageLite& message) &&;

 private:
  bool EndsInFile() const { return !files_.empty() && files_.back().position == parts_.size(); }

  std::vector<std::shared_ptr<const void>> owners_;
  std::byte* room_ = nullptr;
  std::vector<Bytes> parts_;
  std::vector<FileRange> files_;
  int open_files_ = 0;
};

}  // namespace shardkeep::server
